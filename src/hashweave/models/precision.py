"""A memory in 8 bits a weight: whole numbers, times a power of two for each block. It trains in float32."""

import torch
from torch import Tensor

BLOCK = 64
INT8_WEIGHT_BYTES = 1 + 1 / BLOCK
_LARGEST = 127
MIN_EXPONENT = -126


def stored_bytes(numel: int, precision: str) -> int:
    return 4 * numel if precision == "float32" else numel + -(-numel // BLOCK)


def max_int8_weights(size: int) -> int:
    return size - -(-size // (BLOCK + 1))


def in_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def powers_of_two(exponents: Tensor) -> Tensor:
    """From their bits, since `pow` need not be exact."""
    if torch.compiler.is_exporting():  # ONNX cannot view bits as a float
        table = torch.tensor([2.0**exponent for exponent in range(MIN_EXPONENT, 128)])
        return table[exponents.long() - MIN_EXPONENT]
    return ((exponents.int() + 127) << 23).view(torch.float32)


def to_int8(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The whole numbers and the exponents. Weights that came from `from_int8` lose nothing."""
    blocks = in_blocks(weights.detach())
    fractions, exponents = torch.frexp(blocks.abs().amax(1))
    exponents = (exponents - 7 + (fractions * 128 > _LARGEST).int()).clamp(min=MIN_EXPONENT)
    numbers = (blocks / powers_of_two(exponents)[:, None]).round_().view(-1)[: len(weights)]
    return numbers.to(torch.int8), exponents.to(torch.int8)


def from_int8(numbers: Tensor, exponents: Tensor) -> Tensor:
    if (numbers.dtype, exponents.dtype, exponents.shape) != (
        torch.int8,
        torch.int8,
        (-(-len(numbers) // BLOCK),),
    ):
        raise ValueError(f"an int8 memory needs an int8 exponent for each {BLOCK} weights")
    return (in_blocks(numbers) * powers_of_two(exponents)[:, None]).view(-1)[: len(numbers)].clone()
