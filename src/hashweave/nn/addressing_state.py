"""A layer's addressing as one int64 tensor, which no dtype cast can round. See docs/formats.md."""

import struct
from typing import Any

import torch
from torch import Tensor

from hashweave.arguments import finite
from hashweave.schemes import Codes, Lma, RandomSigns, Robe, Signatures
from hashweave.schemes.admission import Admission, Admitted
from hashweave.schemes.base import Scheme
from hashweave.schemes.codes import IdTable
from hashweave.schemes.hashing import HASH_VERSION
from hashweave.schemes.robe import has_table_bias
from hashweave.schemes.tiles import Rz, Tiles
from hashweave.schemes.uma import Uma

STATE_VERSION = 1
_NUMBERS: dict[type, int] = {Robe: 1, Lma: 2, RandomSigns: 3, Uma: 4, Admitted: 8, Codes: 9}
_MATRIX_NUMBERS: dict[type, int] = {Tiles: 5, Robe: 6, Rz: 7}
_WITH_TABLE_BIAS = {1: 10, 6: 11}  # numbers of their own, so that an older release refuses them
_ROOM_FOR_A_FEATURE = 8
_DAMAGED = "a hashed layer's _extra_state is damaged, or comes from a newer hashweave"


def _words(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _counted(words: Tensor) -> list[Tensor]:
    return [_words(len(words)), words]


def _scheme_words(scheme: Scheme) -> list[Tensor]:
    """Return the scheme's words that follow the header of nine."""
    if isinstance(scheme, Uma):
        signature = _words() if scheme.signature is None else scheme.signature
        settings = _words(scheme.id_offset, scheme.key_bits, scheme.keys_to_use)
        return [settings, *_counted(_words(*scheme.random_numbers)), *_counted(signature)]
    if isinstance(scheme, Admitted):
        held = scheme.admission
        return [_words(held._seed, held.count), *_counted(_words(*held._salts)), *_counted(held._words)]
    if isinstance(scheme, Codes):
        parts = [_words(scheme.stages, scheme._seed, len(scheme._by_table))]
        for name, (*sizes, words) in scheme._by_table.items():
            parts += [*_counted(_words(*name.encode())), _words(*sizes), *_counted(words)]
        return parts if scheme._packed is None else [*parts, *_counted(scheme._packed)]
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


def _header(scheme: object, numbers: dict[type, int], *fields: int, scale: float) -> Tensor:
    """The nine words that all layers have. The fields are dim, seed, chunk, align and signed."""
    number = next(number for kind, number in numbers.items() if isinstance(scheme, kind))
    if has_table_bias(scheme):
        number = _WITH_TABLE_BIAS[number]
    return _words(
        STATE_VERSION, number, HASH_VERSION, *fields, *struct.unpack("<q", struct.pack("<d", scale))
    )


def pack_state(scheme: Scheme, dim: int, scale: float) -> Tensor:
    layout = scheme._layout(dim)
    fields = (dim, getattr(scheme, "seed", 0), layout.chunk, layout.align, int(layout.signed))
    return torch.cat([_header(scheme, _NUMBERS, *fields, scale=scale), *_scheme_words(scheme)])


def pack_matrix_state(scheme: Any, out_features: int, in_features: int, scale: float) -> Tensor:
    fields: tuple[Any, ...]
    rest: list[Any]
    if isinstance(scheme, Rz):
        fields = (0, scheme.chunk, 1, 0)
        rest = [int(scheme.tiled), *scheme.random_numbers]
    else:
        columns, rest = (scheme.columns, [scheme.rows]) if isinstance(scheme, Tiles) else (scheme.chunk, [])
        fields = (scheme.seed, columns, scheme.align, int(scheme.signed))
    return torch.cat(
        [_header(scheme, _MATRIX_NUMBERS, in_features, *fields, scale=scale), _words(out_features, *rest)]
    )


def holds_codes(state: Tensor) -> bool:
    return int(state[1]) == _NUMBERS[Codes]


class _Reader:
    def __init__(self, state: object, copies: bool = True) -> None:
        if not isinstance(state, Tensor) or state.dtype != torch.int64 or state.dim() != 1:
            raise ValueError(
                f"a hashed layer's _extra_state must be a flat int64 tensor, not {state!r}. "
                "Was the state_dict cast to another dtype?"
            )
        self.rest = state.cpu()
        self.table_bias = False
        self._copies = copies

    def header(self, numbers: dict[type, int]) -> tuple[Any, ...]:
        """The scheme's number, dim, seed, chunk, align, signed and scale."""
        version, number, hash_version, *fields, signed, scale_bits = self.take(9).tolist()
        self.table_bias = number in _WITH_TABLE_BIAS.values()
        number = next((plain for plain, biased in _WITH_TABLE_BIAS.items() if biased == number), number)
        known = [*_NUMBERS.values(), *_MATRIX_NUMBERS.values()]
        if (version, hash_version) != (STATE_VERSION, HASH_VERSION) or number not in known:
            raise ValueError(
                f"{_DAMAGED}: its format, scheme and hash version are {[version, number, hash_version]}"
            )
        if number not in numbers.values():
            raise ValueError(
                "of the saved layer and this one, one is a HashedLinear and the other an embedding"
            )
        return number, *fields, bool(signed), *struct.unpack("<d", struct.pack("<q", scale_bits))

    def finish(self) -> None:
        if len(self.rest):
            raise ValueError(f"{_DAMAGED}: it has {len(self.rest)} words too many")

    def take(self, count: int) -> Tensor:
        if not 0 <= count <= len(self.rest):
            raise ValueError(f"{_DAMAGED}: it ends early")
        taken = self.rest[:count]
        self.rest = self.rest[count:]
        return taken.clone(memory_format=torch.contiguous_format) if self._copies else taken

    def counted(self) -> Tensor:
        return self.take(int(self.take(1)))

    def signatures(self) -> tuple[str, Signatures]:
        table = bytes(self.counted().tolist()).decode()
        ids = self.counted()
        hashes = int(self.take(1))
        pairs = self.take((len(ids) * hashes + 1) // 2)
        return table, Signatures(ids, pairs.view(torch.int32)[: len(ids) * hashes].view(len(ids), hashes))

    def id_table(self) -> tuple[str, IdTable]:
        table = bytes(self.counted().tolist()).decode()
        bits, fingerprint_bits, shards = self.take(3).tolist()
        return table, IdTable(bits, fingerprint_bits, shards, self.counted())

    def codes(self, chunks: int) -> Codes:
        stages, seed, tables = self.take(3).tolist()
        if not tables:
            return Codes._restore(stages, chunks, packed=self.counted())
        return Codes._restore(
            stages, chunks, seed=seed, by_table=dict(self.id_table() for _ in range(tables))
        )


def with_room(state: Tensor, features: int) -> Tensor:
    """Return a state as one row, with room around it, so that it can serve as the kernels' constants."""
    return torch.nn.functional.pad(state, (_ROOM_FOR_A_FEATURE * features, 1))[None]


def without_room(stored: Tensor, features: int) -> tuple[Tensor, int]:
    """Return the state within what `with_room` gave, and the room before it. A flat state has none."""
    room = 0 if stored.dim() == 1 else _ROOM_FOR_A_FEATURE * features
    return stored[0, room:-1] if room else stored, room


def unpack_state(state: object, *, copies: bool = True) -> tuple[Scheme, int, float]:
    """Return the scheme, dim and scale that `pack_state` was given. Without copies, it holds views."""
    reader = _Reader(state, copies)
    number, dim, seed, chunk, align, signed, scale = reader.header(_NUMBERS)
    scheme: Scheme
    if number == _NUMBERS[Robe]:
        scheme = Robe(chunk, align=align, signed=signed, seed=seed, table_bias=reader.table_bias)
    elif number == _NUMBERS[Admitted]:
        filter_seed, count = reader.take(2).tolist()
        salts = tuple(reader.counted().tolist())
        admission = Admission._restore(filter_seed, count, salts, reader.counted())
        scheme = Admitted(Robe(chunk, align=align, signed=signed, seed=seed), admission)
    elif number == _NUMBERS[Codes]:
        scheme = reader.codes(dim // max(chunk, 1))
    elif number == _NUMBERS[RandomSigns]:
        scheme = RandomSigns(seed=seed)
    elif number == _NUMBERS[Lma]:
        length, tables = reader.take(2).tolist()
        by_table = dict(reader.signatures() for _ in range(tables))
        scheme = Lma(by_table, chunk, hashes_per_chunk=length, align=align, signed=signed, seed=seed)
    else:
        id_offset, key_bits, keys_to_use = reader.take(3).tolist()
        numbers = tuple(reader.counted().tolist())
        signature = reader.counted()
        scheme = Uma(
            numbers, chunk, id_offset, key_bits, keys_to_use, signed, signature if len(signature) else None
        )
    reader.finish()
    return scheme, dim, scale


def unpack_matrix_state(state: object) -> tuple[Tiles | Robe | Rz, int, int, float]:
    """Return the scheme, out_features, in_features and scale that `pack_matrix_state` was given."""
    reader = _Reader(state)
    number, in_features, seed, columns, align, signed, scale = reader.header(_MATRIX_NUMBERS)
    out_features = int(reader.take(1))
    scheme: Tiles | Robe | Rz
    if number == _MATRIX_NUMBERS[Tiles]:
        scheme = Tiles(int(reader.take(1)), columns, align=align, signed=signed, seed=seed)
    elif number == _MATRIX_NUMBERS[Robe]:
        scheme = Robe(columns, align=align, signed=signed, seed=seed, table_bias=reader.table_bias)
    else:
        tiled, *numbers = reader.take(5).tolist()
        scheme = Rz(tuple(numbers), columns, bool(tiled))
    reader.finish()
    return scheme, out_features, in_features, finite("the saved scale", scale)
