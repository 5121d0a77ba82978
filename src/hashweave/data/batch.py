"""Rows as tensors. The records travel whole, and are cut into their fields on the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Bags(NamedTuple):
    """List after list, and in each row after row."""

    keys: Tensor
    values: Tensor | None
    offsets: Tensor  # [lists * rows + 1]. Any keys after the last are in no list


class Inputs(NamedTuple):
    numbers: Tensor  # [rows, numeric]
    ids: Tensor  # [rows, categorical]
    bags: Bags | None = None


class Batch:
    def __init__(self, layout: np.dtype, words: Tensor, bags: Bags | None) -> None:
        """`words` is int64 [rows, width], and each of its rows a record of `layout`."""
        self._layout = layout
        self.words = words
        self.bags = bags

    def __len__(self) -> int:
        return len(self.words)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.words, *(tensor for tensor in self.bags or () if tensor is not None)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        bags = self.bags and Bags._make(None if tensor is None else change(tensor) for tensor in self.bags)
        return Batch(self._layout, change(self.words), bags)

    def padded(self, count: int) -> "Batch":
        """To `count` rows, with some that weigh nothing and have empty lists."""
        lacking = count - len(self)
        bags = self.bags
        if bags is not None:
            lengths = functional.pad(self._field("lengths", torch.int32).T, (0, lacking))
            bags = bags._replace(offsets=functional.pad(lengths.flatten().cumsum(0), (1, 0)))
        return Batch(self._layout, functional.pad(self.words, (0, 0, 0, lacking)), bags)

    def _field(self, name: str, dtype: torch.dtype) -> Tensor:
        assert self._layout.fields is not None
        kind, offset = self._layout.fields[name][:2]
        return self.words.view(dtype).narrow(1, offset // dtype.itemsize, kind.itemsize // dtype.itemsize)

    @property
    def numbers(self) -> Tensor:
        return self._field("numbers", torch.float64)

    @property
    def labels(self) -> Tensor:
        """Int32 [rows] for one class, float64 [rows] for one amount, or else float64 [rows, targets]."""
        if self._layout["targets"].itemsize:
            return self._field("targets", torch.float64).squeeze(1)
        return self._field("label", torch.int32)[:, 0]

    @property
    def weights(self) -> Tensor:
        return self._field("weight", torch.float32)[:, 0]

    def inputs(self) -> Inputs:
        return Inputs(self.numbers.contiguous(), self._field("ids", torch.int64).contiguous(), self.bags)

    def id_columns(self) -> list[Tensor]:
        """The ids of each column of ids, and then of each column of lists."""
        lists = () if self.bags is None else self.bags.keys.split(self._list_sizes())
        return [*self._field("ids", torch.int64).unbind(1), *lists]

    def _list_sizes(self) -> list[int]:
        return self._field("lengths", torch.int32).sum(0).tolist()
