"""The addressing of apd10/universal_memory_allocation, for weights that were trained with it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hashweave.arguments import int64, positive
from hashweave.schemes.base import Layout, Scheme
from hashweave.schemes.hashing import as_int64

SIGN_FACTOR = 71371560971
SIGN_TERM = 46023704752
SIGN_MODULUS = 100000004987
MAX_KEY_BITS = 59
_FIRST_FIELD_NUMBER = 11

# The constants are the first four random numbers, the rest of this header, the shift of each chunk's each
# field, and the signatures. Without signatures, FIELDS is 0.
ID_OFFSET, KEY_BITS, FIELDS, SIGNATURES_AT, HEADER = range(4, 9)


@dataclass(frozen=True, eq=False)
class Uma(Scheme):
    """`hashweave.compat.uma_embedding_bag` makes this, and describes its fields."""

    random_numbers: tuple[int, ...] = field(repr=False)
    chunk: int
    id_offset: int
    key_bits: int
    keys_to_use: int
    static_sign: bool
    signature: Tensor | None = field(repr=False)

    def __post_init__(self) -> None:
        positive("chunk", self.chunk)
        int64("-id_offset", -int64("id_offset", self.id_offset))
        bits = positive("key_bits", self.key_bits) * positive("keys_to_use", self.keys_to_use)
        if bits > MAX_KEY_BITS or self.key_bits > 32:
            raise ValueError(
                f"key_bits must be at most 32, and key_bits * keys_to_use under 60, but they are "
                f"{self.key_bits} and {bits}"
            )
        needed = 4 if self.signature is None else _FIRST_FIELD_NUMBER + 2 * self.keys_to_use
        if len(self.random_numbers) < needed:
            raise ValueError(f"{needed} random_numbers are needed, but there are {len(self.random_numbers)}")
        positive("random_numbers[0], the modulus,", self.random_numbers[0])
        if self.signature is not None and not len(self.signature):
            raise ValueError("signature is empty, so no id would be valid")

    def _layout(self, dim: int) -> Layout:
        name = "uma" + " lma" * (self.signature is not None) + " signs" * self.static_sign
        layout = Layout(name, self.chunk, 1, self.static_sign)
        if self.signature is None:
            return layout
        return layout._replace(rows=len(self.signature), first_id=-self.id_offset)

    def _filled_in(self, dim: int, tables: tuple[str, ...], claim_seed: Callable[[int | None], int]) -> Self:
        if len(set(tables)) > 1:
            raise ValueError(f"the original addressing knows one table, but the layer has {list(tables)}")
        return self

    def _shift(self, chunk_index: int, field_index: int) -> int:
        first = _FIRST_FIELD_NUMBER + 2 * field_index
        factor, term = self.random_numbers[first : first + 2]
        drawn = as_int64(factor * chunk_index + term) % self.random_numbers[0]
        return drawn % (64 // self.key_bits - 1) * self.key_bits

    def _constants(self, dim: int, tables: tuple[str, ...]) -> Tensor:
        fields = 0 if self.signature is None else self.keys_to_use
        shifts = [self._shift(chunk, at) for chunk in range(-(-dim // self.chunk)) for at in range(fields)]
        header = [*self.random_numbers[:4], self.id_offset, self.key_bits, fields, HEADER + len(shifts)]
        words = torch.tensor(header + shifts, dtype=torch.int64, device="cpu")
        return words if self.signature is None else torch.cat([words, self.signature])

    @property
    def _learns(self) -> bool:
        return not self.static_sign

    def _fixed_memory(self) -> Tensor:
        return torch.ones(self.chunk, device="cpu")
