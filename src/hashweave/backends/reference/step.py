"""The optimizers' rules, each as it is usually written."""

import torch
from torch import Tensor

from hashweave.backends.reference.split import join, split
from hashweave.backends.rows import RowGradient, row_indices
from hashweave.backends.rule import Rule, Scaling, Trained, rowwise_width


def _decay(rule: Rule, weight: Tensor) -> Tensor | float:
    return rule.weight_decay * weight if rule.weight_decay else 0.0  # 0 times an infinite weight is NaN


def _sgd(rule: Rule, weight: Tensor, tensor: Trained, count: int) -> Tensor:
    grad = tensor.grad + _decay(rule, weight)
    if tensor.first is None:
        return grad
    tensor.first.copy_(rule.beta1 * tensor.first + (1 if count == 1 else 1 - rule.dampening) * grad)
    return grad + rule.beta1 * tensor.first if rule.nesterov else tensor.first


def _adagrad(rule: Rule, weight: Tensor, tensor: Trained, count: int) -> Tensor:
    assert tensor.second is not None
    grad = tensor.grad + _decay(rule, weight)
    tensor.second.add_(grad.square().mean(1, keepdim=True) if rule.name == "rowwise" else grad.square())
    return grad / (tensor.second.sqrt() + rule.eps) / (1 + (count - 1) * rule.lr_decay)


def _adamw(rule: Rule, weight: Tensor, tensor: Trained, count: int) -> Tensor:
    assert tensor.first is not None and tensor.second is not None
    first = tensor.first.copy_(rule.beta1 * tensor.first + (1 - rule.beta1) * tensor.grad)
    second = tensor.second.copy_(rule.beta2 * tensor.second + (1 - rule.beta2) * tensor.grad.square())
    if tensor.peak is not None:
        second = tensor.peak.copy_(torch.maximum(tensor.peak, second))
    if rule.bias_correction:
        first = first / (1 - rule.beta1**count)
        second = second / (1 - rule.beta2**count)
    return first / (second.sqrt() + rule.eps) + _decay(rule, weight)


def _lamb(rule: Rule, weight: Tensor, tensor: Trained, count: int) -> Tensor:
    direction = _adamw(rule, weight, tensor, count)
    weight_norm = weight.square().sum().sqrt()
    length = direction.square().sum().sqrt()
    trust = weight_norm.clamp(max=rule.max_weight_norm) / length
    return direction * torch.where((weight_norm == 0) | (length == 0), 1, trust)


_DIRECTIONS = {"sgd": _sgd, "adagrad": _adagrad, "rowwise": _adagrad, "adamw": _adamw, "lamb": _lamb}


def _move(rule: Rule, tensor: Trained, scaling: Scaling) -> None:
    weight = tensor.weight if tensor.low_bits is None else join(tensor.weight, tensor.low_bits)
    grad = tensor.grad.to(weight.dtype) / (1 if scaling.scale is None else float(scaling.scale))
    tensor = tensor._replace(grad=-grad if rule.maximize else grad)
    weight = weight - float(rule.lr) * _DIRECTIONS[rule.name](rule, weight, tensor, int(tensor.step))
    if tensor.low_bits is not None:
        weight, low_bits = split(weight)
        tensor.low_bits.copy_(low_bits)
    tensor.weight.copy_(weight)


def _move_rows(rule: Rule, tensor: Trained, slots: Tensor | None, width: int, scaling: Scaling) -> None:
    rows = tensor.weight.numel() // width  # a flat memory may end in part of one

    def per_row(name: str) -> bool:
        return rule.name == "rowwise" and name == "second"

    whole = {
        name: part.view(-1, 1) if per_row(name) else part.view(-1)[: rows * width].view(rows, width)
        for name, part in tensor._asdict().items()
        if part is not None and name not in ("grad", "step")
    }
    chosen = slice(None) if slots is None else slots
    parts = {name: part[chosen] for name, part in whole.items()}
    _move(rule, tensor._replace(grad=tensor.grad.view(-1, width), **parts), scaling)
    if slots is not None:
        for name, part in parts.items():
            whole[name][slots] = part


def step(rule: Rule, tensors: list[Trained], scaling: Scaling) -> None:
    """Steps tensors of like dtypes."""
    if scaling.found_inf is not None and scaling.found_inf:
        return
    for tensor in tensors:
        tensor.step.add_(1)
        width = rowwise_width(rule, tensor)
        if width is None:
            _move(rule, tensor, scaling)
        else:
            _move_rows(rule, tensor, None, width, scaling)


def step_rows(
    rule: Rule, tensor: Trained, indices: Tensor | None, length: Tensor | None, scaling: Scaling
) -> None:
    """Steps the touched rows alone. `tensor.grad`, `indices` and `length` are a RowGradient."""
    if scaling.found_inf is not None and scaling.found_inf:
        return
    tensor.step.add_(1)
    rows = row_indices(RowGradient(tensor.grad, indices, length))
    touched = tensor._replace(grad=tensor.grad[rows >= 0])
    _move_rows(rule, touched, rows[rows >= 0], tensor.grad.shape[1], scaling)
