"""What training and serving need of any model: it maps `Inputs` to logits, [rows] or [rows, classes]."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hashweave.data.schema import Schema


class Model(torch.nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.unknown_in_validation: dict[str, float] = {}  # each column's share of ids, once it is loaded

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def training_precision(self) -> AbstractContextManager[None]:
        """In which the forward of a training step runs."""
        return nullcontext()

    @property
    def embedding_bytes(self) -> int:
        """Every stored byte that depends on ids."""
        raise NotImplementedError

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        """For each id and its table's index, whether it has learned nothing of it. All are on the CPU."""
        raise NotImplementedError

    @property
    def model_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored_state().values())

    def stored_state(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        self.load_state_dict(stored, assign=True)
