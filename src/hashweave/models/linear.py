"""A sparse linear model: a weight for each key or id, and class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hashweave.backends.reference.addresses import robe_key
from hashweave.data.batch import Bags
from hashweave.data.schema import Schema
from hashweave.models.base import Model
from hashweave.models.numbers import NumberTransform
from hashweave.models.precision import powers_of_two
from hashweave.nn import IndexLinear
from hashweave.schemes.hashing import UNNAMED_TABLE, table_salts

MOST_SLOTS = 2**31 - 1
BYTES_PER_CENTRE = 12
_LARGEST_VALUE = 32.0  # in a key's own usual values, so that one outlier cannot swamp a row


@dataclass(frozen=True)
class LinearArchitecture:
    slots: int
    hashes: bool  # libsvm keys past the slots, which otherwise count for nothing
    takes_logs: bool  # of libsvm's values
    seed: int
    centred: int  # libsvm keys that nearly every row has, far from 0
    network: str = "linear"
    first_hashed: int = (
        0  # slot. Once a hashing model has grown, libsvm's low keys have those before it alone
    )
    keys: int | None = None  # about how many have been hashed, if that is known

    def __post_init__(self) -> None:
        if not 0 < self.slots <= MOST_SLOTS:
            raise ValueError(f"a linear model has from 1 to {MOST_SLOTS:,} slots, not {self.slots}")


def output_count(schema: Schema) -> int:
    return schema.class_count if schema.class_count > 2 else 1


def bytes_per_slot(schema: Schema) -> int:
    return 4 * output_count(schema) + schema.sparse


def _places(rising: Tensor, keys: Tensor) -> Tensor:
    """Where each key stands, if it does."""
    last = len(rising) - 1
    if not torch.compiler.is_exporting():
        return torch.searchsorted(rising, keys).clamp(max=last)
    places = torch.zeros_like(keys)  # ONNX has no search
    for bit in reversed(range(last.bit_length())):
        probes = (places + 2**bit).clamp(max=last)
        places = torch.where(rising[probes] <= keys, probes, places)
    return places


class LinearModel(Model):
    salts: Tensor
    exponents: Tensor  # libsvm's values are divided by 2 to the power of their slot's
    centred_keys: Tensor  # in rising order
    centres: Tensor

    def __init__(self, schema: Schema, architecture: LinearArchitecture) -> None:
        super().__init__(schema)
        self.architecture = architecture
        self.numbers = NumberTransform(len(schema.number_inputs))
        self.plain_numbers = NumberTransform(len(schema.number_inputs), takes_logs=False)
        self.keys = IndexLinear(architecture.slots, output_count(schema))
        self.number_weights = torch.nn.Parameter(
            torch.zeros(3 * len(schema.number_inputs), output_count(schema))
        )
        for parameter in self.keys.parameters():
            torch.nn.init.zeros_(parameter)
        self.register_buffer(
            "salts", table_salts(architecture.seed, tuple(schema.id_tables.values()) or UNNAMED_TABLE)
        )
        self.register_buffer("exponents", torch.zeros(architecture.slots * schema.sparse, dtype=torch.int8))
        self.register_buffer("centred_keys", torch.zeros(architecture.centred, dtype=torch.int64))
        self.register_buffer("centres", torch.zeros(architecture.centred))

    @property
    def embedding_bytes(self) -> int:
        return (
            self.architecture.slots * bytes_per_slot(self.schema)
            + self.architecture.centred * BYTES_PER_CENTRE
        )

    def slots_of(self, ids: Tensor, tables: Tensor) -> Tensor:
        high_half = (robe_key(ids, tables, self.salts) >> 32) & (2**32 - 1)
        first = self.architecture.first_hashed
        return first + (high_half * (self.architecture.slots - first) >> 32)

    @torch.no_grad()
    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        slots = self.slots_of(ids.to(self.device), features.to(self.device))
        return ~self.keys.weight[slots].any(1).cpu()

    def unscaled_pairs(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The slot and the value of each libsvm entry."""
        if self.architecture.takes_logs:
            values = values.sign() * values.abs().log1p()
        if self.architecture.centred:
            places = _places(self.centred_keys, keys)
            values = values - self.centres[places] * (self.centred_keys[places] == keys)
        fits = (keys >= 0) & (keys < (self.architecture.first_hashed or self.architecture.slots))
        if self.architecture.hashes:
            return torch.where(fits, keys, self.slots_of(keys, keys.new_zeros(1))), values
        return keys * fits, values * fits

    def scaled_pairs(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        slots, values = self.unscaled_pairs(keys, values)
        return slots, (values / powers_of_two(self.exponents[slots])).clamp(-_LARGEST_VALUE, _LARGEST_VALUE)

    def _ids(self, ids: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor, Tensor]:
        (count, width), device = ids.shape, ids.device
        slots = self.slots_of(ids, torch.arange(width, device=device)).flatten()
        offsets = torch.arange(count, device=device) * width
        values = torch.ones_like(slots, dtype=torch.float32)
        if bags is None:
            return slots, values, offsets
        lengths = bags.offsets.diff()
        bag = torch.repeat_interleave(lengths, output_size=len(bags.keys))
        rows = torch.cat([torch.arange(count, device=device).repeat_interleave(width), bag % count])
        rows, order = rows.sort(stable=True)
        slots = torch.cat([slots, self.slots_of(bags.keys, width + bag // count)])[order]
        values = torch.cat([values, lengths[bag].float().rsqrt()])[order]  # a list weighs as one id
        return slots, values, torch.searchsorted(rows, torch.arange(count, device=device))

    def entries(self, ids: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor, Tensor]:
        """Slots, values, and each row's offset."""
        if bags is not None and bags.values is not None:
            return *self.scaled_pairs(bags.keys, bags.values), bags.offsets[:-1]
        return self._ids(ids, bags)

    def with_numbers(self, logits: Tensor, numbers: Tensor) -> Tensor:
        if self.schema.number_inputs:
            plain = self.plain_numbers(numbers)[:, : len(self.schema.number_inputs)]
            logits = logits + torch.cat([self.numbers(numbers), plain], 1) @ self.number_weights
        return logits if self.schema.class_count > 2 else logits.squeeze(1)

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        return self.with_numbers(self.keys(*self.entries(ids, bags)), numbers)
