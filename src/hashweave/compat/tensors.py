"""Takes in the tensors that the original libraries saved."""

from typing import Any

import torch
from torch import Tensor

from hashweave.memory import Memory
from hashweave.ops.checks import check_tensor


def flat_integers(name: str, values: Any) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu").detach()
    tensor = tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
        raise TypeError(f"{name} must be flat int64 or int32 values, not {tensor.dtype} {list(tensor.shape)}")
    return tensor.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def memory_holding(weight: Tensor | Memory) -> Memory:
    if isinstance(weight, Memory):
        return weight
    check_tensor("hashed_weight", weight)
    if weight.dim() != 1:
        raise ValueError(f"hashed_weight must have one dimension, not shape {list(weight.shape)}")
    memory = Memory(numel=len(weight), dtype=weight.dtype, device="meta")
    # The original's layers share one Parameter, and layers made from that go on sharing it.
    memory.weight = (
        weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Parameter(weight.detach().clone())
    )
    return memory
