"""Each optimizer's arguments, and the rule and moments that follow from them."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hashweave.backends.rows import RowGradient
from hashweave.backends.rule import Rule, Trained
from hashweave.memory import check_chunks_cover_rows, row_width
from hashweave.ops.step import Update
from hashweave.optim.base import FusedOptimizer, Group
from hashweave.optim.state import Moments


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


def _rule(name: str, group: Group, **fields: Any) -> Rule:
    return Rule(name, group["lr"], float(group["weight_decay"]), bool(group.get("maximize")), **fields)


def _adam_rule(name: str, group: Group, **fields: Any) -> Rule:
    beta1, beta2 = map(float, group["betas"])
    return _rule(name, group, beta1=beta1, beta2=beta2, eps=float(group["eps"]), **fields)


def _as_matrices(tensor: Trained, width: int) -> list[Trained]:
    """A flat tensor's whole rows, and the shorter row that it may end in."""
    rows, rest = divmod(len(tensor.weight), width)

    def piece(first_row: int, shape: tuple[int, int], step: Tensor) -> Trained:
        span = slice(first_row * width, first_row * width + math.prod(shape))
        weight, grad, low_bits = (None if part is None else part[span].view(shape) for part in tensor[:3])
        assert weight is not None and grad is not None and tensor.second is not None
        return Trained(
            weight, grad, low_bits, None, tensor.second[first_row : first_row + shape[0]], None, step
        )

    whole = piece(0, (rows, width), tensor.step)
    return [whole, piece(rows, (1, rest), tensor.step.clone())] if rest else [whole]


class SGD(FusedOptimizer):
    """`torch.optim.SGD` in one fused launch, which trains bfloat16 parameters exactly as float32 ones.

    With a sparse gradient, weight decay and momentum reach only the rows touched.

    Args:
        params: The parameters, or dicts that define groups of them. Float32, bfloat16 or float64.
        lr: The learning rate. Under a CUDA graph with a scheduler, give a tensor on the GPU.
        momentum: The decay rate of the running sum of gradients.
        dampening: The share of each gradient that is left out of that sum.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Uses Nesterov's momentum, which needs `momentum` and no dampening.
        maximize: Ascends the gradient instead of descending.
        foreach: Accepted for torch's sake. The step is always fused, and True gives a warning.
        differentiable: Must be False.
        fused: Accepted for torch's sake. The step is always fused, and False gives a warning.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range, or a parameter stands twice.

    Examples:
        >>> layer = hw.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = hw.optim.SGD(layer.parameters(), lr=0.25)
        >>> layer(torch.tensor([2, 2])).sum().backward()
        >>> optimizer.step()
        >>> layer.weight.flatten().tolist()
        [1.0, 1.0, 0.5]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _rule(self, group: Group) -> Rule:
        momentum = float(group["momentum"])
        dampening = float(group["dampening"])
        return _rule("sgd", group, beta1=momentum, dampening=dampening, nesterov=bool(group["nesterov"]))

    def _moments(self, group: Group) -> Moments:
        return Moments(first="momentum_buffer" if group["momentum"] else None)


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad` in one fused launch, which trains bfloat16 parameters exactly as float32 ones.

    With a sparse gradient, weight decay reaches only the rows touched.

    Args:
        params: The parameters, or dicts that define groups of them. Float32, bfloat16 or float64.
        lr: The learning rate. Under a CUDA graph with a scheduler, give a tensor on the GPU.
        lr_decay: Step t has the rate `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The first value of the sums of squared gradients.
        eps: Added to the denominator.
        foreach: Accepted for torch's sake. The step is always fused, and True gives a warning.
        maximize: Ascends the gradient instead of descending.
        differentiable: Must be False.
        fused: Accepted for torch's sake. The step is always fused, and False gives a warning.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range, or a parameter stands twice.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = hw.optim.Adagrad([weight], lr=0.1)
        >>> weight.grad = torch.tensor([100.0, -0.01])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    _is_rowwise = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _rule(self, group: Group) -> Rule:
        name = "rowwise" if self._is_rowwise else "adagrad"
        return _rule(name, group, eps=float(group["eps"]), lr_decay=float(group["lr_decay"]))

    def _moments(self, group: Group) -> Moments:
        start = float(group["initial_accumulator_value"])
        return Moments(second="sum", second_start=start, rowwise=self._is_rowwise)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which grows by the mean of the row's squared gradients.

    A row is an index of the first dimension. In a flat `Memory` it is, by default, its shortest chunk.

    Args:
        params: The parameters, or dicts that define groups of them. Float32, bfloat16 or float64.
        lr: The learning rate. Under a CUDA graph with a scheduler, give a tensor on the GPU.
        lr_decay: Step t has the rate `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The first value of the sums of squared gradients.
        eps: Added to the denominator.
        foreach: Accepted for torch's sake. The step is always fused, and True gives a warning.
        maximize: Ascends the gradient instead of descending.
        differentiable: Must be False.
        fused: Accepted for torch's sake. The step is always fused, and False gives a warning.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range, or a memory's width does not divide its layers' chunks.

    Examples:
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> optimizer = hw.optim.RowwiseAdagrad([weight])
        >>> weight.grad = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
        >>> optimizer.step()
        >>> optimizer.state[weight]["sum"].tolist()
        [12.5, 2.0]
    """

    _is_rowwise = True

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for parameter in group["params"]:
            check_chunks_cover_rows(parameter)

    def _updates(
        self, parameter: Tensor, grad: Tensor | RowGradient, moments: Moments, on_reference: bool
    ) -> list[Update]:
        check_chunks_cover_rows(parameter)  # a layer may have been added or loaded since
        (update,) = super()._updates(parameter, grad, moments, on_reference)
        width = row_width(parameter) if update.rows is None and parameter.dim() == 1 else None
        if width is None:
            return [update]
        return [Update(tensor) for tensor in _as_matrices(update.tensor, width)]


class AdamW(FusedOptimizer):
    """`torch.optim.AdamW` in one fused launch, which trains bfloat16 parameters exactly as float32 ones.

    A sparse gradient moves only the rows that it names, with their moments and their decay.

    Args:
        params: The parameters, or dicts that define groups of them. Float32, bfloat16 or float64.
        lr: The learning rate. Under a CUDA graph with a scheduler, give a tensor on the GPU.
        betas: The decay rates of the gradient's mean and of its square's.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weights by `lr * weight_decay`.
        amsgrad: Divides by the largest second moment so far.
        maximize: Ascends the gradient instead of descending.
        foreach: Accepted for torch's sake. The step is always fused, and True gives a warning.
        capturable: Accepted for torch's sake. Every step after the first can be captured.
        differentiable: Must be False.
        fused: Accepted for torch's sake. The step is always fused, and False gives a warning.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range, or a parameter stands twice.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = hw.optim.AdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.grad = torch.tensor([100.0, -0.01])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8500, 1.0500])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _rule(self, group: Group) -> Rule:
        return _adam_rule("adamw", group, bias_correction=True)

    def _moments(self, group: Group) -> Moments:
        return Moments("exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None)


class Lamb(FusedOptimizer):
    """LAMB (You and others, 2020): AdamW's direction `u`, scaled for each tensor by `|w| / |u|`.

    It takes no sparse gradient, since its norms span the whole tensor.

    Args:
        params: The parameters, or dicts that define groups of them. Float32, bfloat16 or float64.
        lr: The learning rate. Under a CUDA graph with a scheduler, give a tensor on the GPU.
        betas: The decay rates of the gradient's mean and of its square's.
        eps: Added to the denominator.
        weight_decay: This times the weights is added to `u`.
        bias_correction: Corrects the moments for their start at 0, as Adam does.
        max_weight_norm: Caps `|w|` in that ratio.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range, or a parameter stands twice.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = hw.optim.Lamb([weight], lr=0.1)
        >>> weight.grad = torch.tensor([100.0, -1.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        bias_correction: bool = True,
        max_weight_norm: float | None = None,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in ("eps", "max_weight_norm"):
            if group[name] is not None and not group[name] > 0:
                raise ValueError(f"{name} must be above 0, not {group[name]}")

    def _rule(self, group: Group) -> Rule:
        limit = math.inf if group["max_weight_norm"] is None else float(group["max_weight_norm"])
        return _adam_rule(
            "lamb", group, bias_correction=bool(group["bias_correction"]), max_weight_norm=limit
        )

    def _moments(self, group: Group) -> Moments:
        return Moments("exp_avg", "exp_avg_sq")

    def _updates(
        self, parameter: Tensor, grad: Tensor | RowGradient, moments: Moments, on_reference: bool
    ) -> list[Update]:
        if isinstance(grad, RowGradient) or grad.is_sparse:
            raise ValueError(
                "Lamb takes no sparse gradient, since its norms span the whole tensor: "
                "build the layer with sparse=False, or give it another optimizer"
            )
        return super()._updates(parameter, grad, moments, on_reference)
