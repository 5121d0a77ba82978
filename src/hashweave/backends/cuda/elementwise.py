"""The two ends of a network, a launch each: the numbers' transform and the logistic loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.launch import ceil_div, launch, unfilled
from hashweave.backends.lookup import sum_dtype

_NUMBERS_BLOCK = 256
_LOSS_BLOCK = 256


@triton.jit
def _log1p(values: tl.tensor) -> tl.tensor:
    """The second term puts back what rounding the sum lost. The interpreter has no libdevice."""
    small = tl.minimum(values, 1)
    rounded = 1 + small
    return tl.log(1 + values) + (small - (rounded - 1)) / rounded


@triton.jit(do_not_specialize=["size"])
def standardize_kernel(
    result: tl.tensor,
    numbers: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    size: tl.int64,
    COUNT: tl.constexpr,
    TAKES_LOGS: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns = places % COUNT
    values = tl.load(numbers + places, places < size, other=0).to(tl.float64)
    is_missing = values != values
    if TAKES_LOGS:
        logs = _log1p(tl.abs(values))
        values = tl.where(values < 0, -logs, logs)
    values = (values - tl.load(mean + columns)) / tl.load(std + columns)
    values = tl.minimum(tl.maximum(values, -LIMIT), LIMIT)
    targets = result + 2 * places - columns
    tl.store(targets, tl.where(is_missing, 0, values), places < size)
    tl.store(targets + COUNT, is_missing.to(tl.float32), places < size)


def standardize(numbers: Tensor, mean: Tensor, std: Tensor, takes_logs: bool, limit: float) -> Tensor:
    rows, count = numbers.shape
    result = unfilled(numbers, (rows, 2 * count), dtype=torch.float32)
    launch(
        standardize_kernel,
        ceil_div(rows * count, _NUMBERS_BLOCK),
        result,
        numbers.contiguous(),
        mean.contiguous(),
        std.contiguous(),
        rows * count,
        COUNT=count,
        TAKES_LOGS=takes_logs,
        LIMIT=limit,
        BLOCK=_NUMBERS_BLOCK,
    )
    return result


@triton.jit(do_not_specialize=["batch", "label_stride", "weight_stride"])
def logistic_loss_kernel(
    sums: tl.tensor,
    slopes: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    label_stride: tl.int64,
    weight_stride: tl.int64,
    batch: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    SUM: tl.constexpr = sums.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + rows, rows < batch, other=0).to(SUM)
    label = tl.load(labels + rows * label_stride, rows < batch, other=0).to(SUM)
    weight = tl.load(weights + rows * weight_stride, rows < batch, other=0).to(SUM)
    odds = tl.exp(-tl.abs(logit))  # of the less likely class
    losses = tl.where(logit < 0, -label, 1 - label) * logit + _log1p(odds)
    probability = tl.where(logit < 0, odds, 1) / (1 + odds)
    tl.store(slopes + rows, weight * (probability - label), rows < batch)
    tl.store(sums + tl.program_id(0), tl.sum(weight * losses))


def logistic_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and its derivative by each logit."""
    batch = len(logits)
    sums = unfilled(logits, (ceil_div(batch, _LOSS_BLOCK),), dtype=sum_dtype(logits.dtype))
    slopes = unfilled(logits, (batch,), dtype=sums.dtype)
    tensors = (sums, slopes, logits.contiguous(), labels, weights)
    strides = (labels.stride(0), weights.stride(0))
    launch(logistic_loss_kernel, len(sums), *tensors, *strides, batch, BLOCK=_LOSS_BLOCK)
    return sums.sum(), slopes
