"""A network and a linear model that were trained apart, and whose logits are averaged."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from hashweave.data.batch import Bags
from hashweave.data.schema import Schema
from hashweave.models.base import Model
from hashweave.models.hashed import HashedModel
from hashweave.models.linear import LinearArchitecture, LinearModel
from hashweave.models.neural import Architecture


@dataclass(frozen=True, kw_only=True)
class BlendArchitecture(Architecture):
    """The network's, and these."""

    linear: dict[str, Any]  # a LinearArchitecture
    linear_share: float  # of the logits


def _by_member(stored: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    states: dict[str, dict[str, Tensor]] = {"neural": {}, "linear": {}}
    for key, tensor in stored.items():
        prefix, name = key.split(".", 1)
        states[prefix][name] = tensor
    return states


class Blend(Model):
    """It is only served: a training takes it apart."""

    architecture: BlendArchitecture
    architecture_class = BlendArchitecture

    def __init__(self, schema: Schema, architecture: BlendArchitecture, outputs: int = 1) -> None:
        super().__init__(schema, architecture, outputs)
        fields = {
            name: value for name, value in asdict(architecture).items() if not name.startswith("linear")
        }
        self.neural = HashedModel(schema, Architecture(**fields), outputs)
        self.linear = LinearModel(schema, LinearArchitecture(**architecture.linear), outputs)

    @classmethod
    def of(cls, neural: HashedModel, linear: LinearModel, share: float) -> Self:
        """Return a blend of these very models, with the network's record."""
        fields = asdict(neural.architecture)
        architecture = BlendArchitecture(**fields, linear=asdict(linear.architecture), linear_share=share)
        with torch.device("meta"):
            blend = cls(neural.schema, architecture, neural.outputs)
        blend.neural = neural
        blend.linear = linear.to(neural.device)
        blend.record = neural.record
        return blend

    @property
    def embedding_weight(self) -> Tensor:
        return self.neural.embedding_weight

    @property
    def embedding_bytes(self) -> int:
        return self.neural.embedding_bytes + self.linear.embedding_bytes

    @property
    def widest_activation(self) -> int:
        return max(self.neural.widest_activation, self.linear.widest_activation)

    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        return self.neural.are_unknown(ids, features)

    def stored_state(self) -> dict[str, Tensor]:
        members = {"neural": self.neural, "linear": self.linear}
        return {
            f"{prefix}.{name}": tensor
            for prefix, member in members.items()
            for name, tensor in member.stored_state().items()
        }

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        states = _by_member(stored)
        self.neural.load_stored_state(states["neural"])
        self.linear.load_stored_state(states["linear"])

    def load_frozen(self, stored: dict[str, Tensor]) -> None:
        states = _by_member(stored)
        self.neural.load_frozen(states["neural"])
        self.linear.load_frozen(states["linear"])

    def freeze_in_int8(self) -> None:
        self.neural.freeze_in_int8()
        self.linear.freeze_in_int8()

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        logits = self.neural(numbers, ids, bags)
        return logits + self.architecture.linear_share * (self.linear(numbers, ids, bags) - logits)
