"""HashedLinear, DotInteraction and LinearReLU, beside torch's dense operators."""

from collections.abc import Callable, Iterator, Sequence

import torch
from contenders import Contender, require_close
from torch import Tensor

import hashweave as hw

SHARE = 16  # a hashed layer's memory is 1 / SHARE of its matrix
_INPUT_SETS = 2  # small inputs would stay in the cache however many there were

Forward = Callable[..., Tensor]


class Layer(Contender):
    """`oracle` takes the inputs and then the weights, in float64. A step finds all their gradients."""

    takes_turns = True

    def __init__(
        self, name: str, call: Forward, weights: Sequence[Tensor], oracle: Forward, inputs: list[list[Tensor]]
    ) -> None:
        self.name, self.call, self.weights, self.oracle, self.inputs = name, call, weights, oracle, inputs
        self.grad = torch.randn_like(self.forward(0))

    def forward(self, batch: int) -> Tensor:
        return self.call(*self.inputs[batch % _INPUT_SETS])

    def gradients(self, batch: int) -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            self.forward(batch), [*self.inputs[batch % _INPUT_SETS], *self.weights], self.grad
        )

    def step(self, batch: int) -> None:
        self.gradients(batch)

    def check(self) -> None:
        wide = [tensor.detach().double().requires_grad_() for tensor in (*self.inputs[0], *self.weights)]
        expected = self.oracle(*wide)
        tolerance = 2**-6 if self.grad.dtype == torch.bfloat16 else 1e-4
        require_close("the output", self.forward(0).detach(), expected.detach(), tolerance)
        for own, wanted in zip(
            self.gradients(0), torch.autograd.grad(expected, wide, self.grad.double()), strict=True
        ):
            require_close("a gradient", own, wanted, tolerance)


def _draw(device: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[list[Tensor]]:
    return [
        [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
        for _ in range(_INPUT_SETS)
    ]


def _dtype_for(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def linear_contenders(device: str, dtype: torch.dtype, batch: int, width: int) -> list[Contender]:
    memory = hw.Memory(numel=width * width // SHARE, dtype=dtype, device=device)
    ours = hw.nn.HashedLinear(memory, width, width)
    theirs = torch.nn.Linear(width, width, device=device, dtype=dtype)

    def oracle(inputs: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
        with hw.backend("reference"):
            return torch.func.functional_call(ours, {"bias": bias, "memory.weight": weight}, inputs)

    inputs = _draw(device, dtype, (batch, width))
    entrants = [
        Layer(name, ours, [ours.bias, memory.weight], oracle, inputs)
        for name in ("hashweave", "hashweave, deterministic")
    ]
    entrants[1].deterministic = True
    dense = Layer("torch", theirs, [theirs.weight, theirs.bias], torch.nn.functional.linear, inputs)
    return [*entrants[: 2 if device == "cuda" else 1], dense]


def linears(device: str) -> Iterator[tuple[str, list[Contender]]]:
    cases = [(torch.float32, 1, 4096), (torch.float32, 16, 4096), (torch.float32, 1024, 4096)]
    if device == "cuda":
        cases = [(torch.bfloat16, *sizes) for sizes in ((8192, 4096), (1024, 4096), (128, 8192), (16, 8192))]
        cases.append((torch.float32, 16, 8192))
    for dtype, batch, width in cases:
        name = f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, batch {batch:,}, {width} x {width}"
        yield name, linear_contenders(device, dtype, batch, width)


def interaction_contenders(
    device: str, dtype: torch.dtype, batch: int, dim: int, features: int = 26
) -> list[Contender]:
    higher, lower = torch.tril_indices(features + 1, features + 1, -1, device=device)

    def as_in_dlrm(dense: Tensor, sparse: Tensor) -> Tensor:
        stacked = torch.cat([dense[:, None], sparse], 1)
        return torch.cat([dense, torch.bmm(stacked, stacked.mT)[:, higher, lower]], 1)

    inputs = _draw(device, dtype, (batch, dim), (batch, features, dim))
    calls = {"hashweave": hw.nn.DotInteraction(), "torch": as_in_dlrm}
    if device == "cuda":
        calls["torch.compile"] = torch.compile(as_in_dlrm, dynamic=False)
    return [Layer(name, call, [], as_in_dlrm, inputs) for name, call in calls.items()]


def interactions(device: str) -> Iterator[tuple[str, list[Contender]]]:
    for batch, dim in ((65_536, 128), (4096, 16)) if device == "cuda" else ((4096, 64), (4096, 16)):
        yield f"batch {batch:,}, 27 x {dim}", interaction_contenders(device, _dtype_for(device), batch, dim)


def linear_relus(device: str) -> Iterator[tuple[str, list[Contender]]]:
    batch, dtype = 65_536 if device == "cuda" else 4096, _dtype_for(device)
    inputs = _draw(device, dtype, (batch, 1024))

    def contender(name: str, layer: torch.nn.Module) -> Layer:
        layer.to(device, dtype)

        def oracle(wide: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            # The layer's own mask, since rounding puts some values on the other side of 0.
            before_relu = torch.nn.functional.linear(wide, weight, bias)
            masked = before_relu * (layer(inputs[0][0]) > 0)
            return masked + (before_relu.relu() - masked).detach()

        return Layer(name, layer, list(layer.parameters()), oracle, inputs)

    pair = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU())
    yield (
        f"batch {batch:,}, 1024 x 1024",
        [contender("hashweave", hw.nn.LinearReLU(1024, 1024)), contender("torch", pair)],
    )
