"""A layer's addressing as one int64 tensor, which no dtype cast can round. See docs/formats.md."""

import struct

import torch
from torch import Tensor

from hashweave.schemes import Lma, RandomSigns, Robe, Signatures
from hashweave.schemes.base import Scheme
from hashweave.schemes.hashing import HASH_VERSION
from hashweave.schemes.uma import Uma

STATE_VERSION = 1
_NUMBERS: dict[type[Scheme], int] = {Robe: 1, Lma: 2, RandomSigns: 3, Uma: 4}
_DAMAGED = "a hashed layer's _extra_state is damaged, or comes from a newer hashweave"


def _words(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _counted(words: Tensor) -> list[Tensor]:
    return [_words(len(words)), words]


def _scheme_words(scheme: Scheme) -> list[Tensor]:
    """What follows the nine words that all schemes have."""
    if isinstance(scheme, Uma):
        signature = _words() if scheme.signature is None else scheme.signature
        settings = _words(scheme.id_offset, scheme.key_bits, scheme.keys_to_use)
        return [settings, *_counted(_words(*scheme.random_numbers)), *_counted(signature)]
    if not isinstance(scheme, Lma):
        return []
    by_table = scheme._by_table("")
    parts = [_words(scheme.hashes_per_chunk, len(by_table))]
    for table, signatures in by_table.items():
        minhashes = signatures.minhashes.reshape(-1)
        pairs = torch.cat([minhashes, minhashes.new_zeros(len(minhashes) % 2)]).view(torch.int64)
        parts += [*_counted(_words(*table.encode())), *_counted(signatures.ids)]
        parts += [_words(signatures.minhashes.shape[1]), pairs]
    return parts


def pack_state(scheme: Scheme, dim: int, scale: float) -> Tensor:
    (scale_bits,) = struct.unpack("<q", struct.pack("<d", scale))
    number = next(number for kind, number in _NUMBERS.items() if isinstance(scheme, kind))
    layout = scheme._layout(dim)
    fields = (dim, getattr(scheme, "seed", 0), layout.chunk, layout.align, int(layout.signed), scale_bits)
    return torch.cat([_words(STATE_VERSION, number, HASH_VERSION, *fields), *_scheme_words(scheme)])


class _Reader:
    def __init__(self, words: Tensor) -> None:
        self.rest = words.cpu()

    def take(self, count: int) -> Tensor:
        if not 0 <= count <= len(self.rest):
            raise ValueError(f"{_DAMAGED}: it ends early")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken.clone(memory_format=torch.contiguous_format)

    def counted(self) -> Tensor:
        return self.take(int(self.take(1)))

    def signatures(self) -> tuple[str, Signatures]:
        table, ids, hashes = bytes(self.counted().tolist()).decode(), self.counted(), int(self.take(1))
        pairs = self.take((len(ids) * hashes + 1) // 2)
        return table, Signatures(ids, pairs.view(torch.int32)[: len(ids) * hashes].view(len(ids), hashes))


def unpack_state(state: object) -> tuple[Scheme, int, float]:
    """The scheme, dim and scale that `pack_state` was given."""
    if not isinstance(state, Tensor) or state.dtype != torch.int64 or state.dim() != 1:
        raise ValueError(
            f"a hashed layer's _extra_state must be a flat int64 tensor, not {state!r}. "
            "Was the state_dict cast to another dtype?"
        )
    reader = _Reader(state)
    version, number, hash_version, dim, seed, chunk, align, signed, scale_bits = reader.take(9).tolist()
    if (version, hash_version) != (STATE_VERSION, HASH_VERSION) or number not in _NUMBERS.values():
        raise ValueError(
            f"{_DAMAGED}: its format, scheme and hash version are {[version, number, hash_version]}"
        )
    scheme: Scheme
    if number == _NUMBERS[Robe]:
        scheme = Robe(chunk, align=align, signed=bool(signed), seed=seed)
    elif number == _NUMBERS[RandomSigns]:
        scheme = RandomSigns(seed=seed)
    elif number == _NUMBERS[Lma]:
        length, tables = reader.take(2).tolist()
        by_table = dict(reader.signatures() for _ in range(tables))
        scheme = Lma(by_table, chunk, hashes_per_chunk=length, align=align, signed=bool(signed), seed=seed)
    else:
        id_offset, key_bits, keys_to_use = reader.take(3).tolist()
        numbers, signature = tuple(reader.counted().tolist()), reader.counted()
        scheme = Uma(
            numbers,
            chunk,
            id_offset,
            key_bits,
            keys_to_use,
            bool(signed),
            signature if len(signature) else None,
        )
    if len(reader.rest):
        raise ValueError(f"{_DAMAGED}: it has {len(reader.rest)} words too many")
    return scheme, dim, struct.unpack("<d", struct.pack("<q", scale_bits))[0]
