"""The schemes' functions, and the step from a piece's number to its place in a vector."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hashweave.backends import value_checks
from hashweave.backends.cuda.launch import TRITON_DTYPES, ceil_div
from hashweave.backends.lookup import Lookup, code_dtype, slot_count
from hashweave.schemes import admission, codes, hashing, lma, packed_codes, static_function, uma

GOLDEN = tl.constexpr(hashing.GOLDEN)
MIX_FIRST = tl.constexpr(hashing.MIX_FIRST)
MIX_SECOND = tl.constexpr(hashing.MIX_SECOND)
SLOT_MULTIPLIER = tl.constexpr(hashing.SLOT_MULTIPLIER)
WORD_COUNT, WORDS_AT, PER_FEATURE = map(
    tl.constexpr, (admission.WORD_COUNT, admission.WORDS_AT, admission.PER_FEATURE)
)
SALT, FILTER_SALT, PROBES = map(tl.constexpr, (admission.SALT, admission.FILTER_SALT, admission.PROBES))
IS_FILTERED, DEFAULT_KEY = map(tl.constexpr, (admission.IS_FILTERED, admission.DEFAULT_KEY))
LMA_COUNT, LMA_BANDS, LMA_SPANS_AT = map(tl.constexpr, (lma.COUNT, lma.BANDS, lma.SPANS_AT))
LMA_IDS_AT, LMA_BANDS_AT = map(tl.constexpr, (lma.IDS_AT, lma.BANDS_AT))
LMA_FIRST_STEP, LMA_HEADER = map(tl.constexpr, (lma.FIRST_STEP, lma.HEADER))
UMA_ID_OFFSET, UMA_KEY_BITS, UMA_FIELDS = map(tl.constexpr, (uma.ID_OFFSET, uma.KEY_BITS, uma.FIELDS))
UMA_SIGNATURES_AT, UMA_HEADER = map(tl.constexpr, (uma.SIGNATURES_AT, uma.HEADER))
SIGN_FACTOR, SIGN_TERM, SIGN_MODULUS = map(tl.constexpr, (uma.SIGN_FACTOR, uma.SIGN_TERM, uma.SIGN_MODULUS))
ROW_BITS, ROW_CHUNKS = map(tl.constexpr, (packed_codes.BITS, packed_codes.CHUNKS))
MIN_STAGES, STAGES_STEP = map(tl.constexpr, (packed_codes.MIN_STAGES, packed_codes.STEP))
SUM_BITS, SUMS_AT = map(tl.constexpr, (packed_codes.SUM_BITS, packed_codes.SUMS_AT))
TIERS_AT, CODES_AT = map(tl.constexpr, (packed_codes.HEADER, packed_codes.CODES_AT))
PAIRS, NIBBLES, BYTES = map(tl.constexpr, (packed_codes.PAIRS, packed_codes.NIBBLES, packed_codes.BYTES))
COUNT_BITS, WIDTH_BITS = map(tl.constexpr, (packed_codes.COUNT_BITS, codes.WIDTH_BITS))
CODES_PER_FEATURE, CODES_SALT = map(tl.constexpr, (codes.PER_FEATURE, codes.SALT))
SHARDS, SHARDS_AT, CELLS_AT = map(tl.constexpr, (codes.SHARDS, codes.SHARDS_AT, codes.CELLS_AT))
CELL_BITS, CODE_BITS = map(tl.constexpr, (codes.CELL_BITS, codes.CODE_BITS))
KNOWN_KEY, UNKNOWN_KEY = map(tl.constexpr, (codes.KNOWN_KEY, codes.UNKNOWN_KEY))
CELL_PROBES, PLACE_BITS = map(tl.constexpr, (static_function.PROBES, static_function.PLACE_BITS))
SEED_BITS = tl.constexpr(static_function.SEED_BITS)
MUST_NAME_A_ROW = tl.constexpr(f"hashweave: {value_checks.MUST_NAME_A_ROW}")


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 30)) * MIX_FIRST
    word = (word ^ (word >> 27)) * MIX_SECOND
    return word ^ (word >> 31)


@triton.jit
def robe_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    return _mix((ids ^ tl.load(constants + features)).to(tl.uint64)).to(tl.int64)


@triton.jit
def robe_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    word = (keys.to(tl.uint64) ^ (chunk_index.to(tl.uint64) * GOLDEN)) * SLOT_MULTIPLIER
    return tl.umulhi(word, tl.zeros_like(word) + slots.to(tl.uint64) * 2)


@triton.jit
def admitted_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    feature_at = features * PER_FEATURE
    hashed = robe_key(ids, feature_at + FILTER_SALT, constants).to(tl.uint64)
    index = ((hashed >> 32) * tl.load(constants + WORD_COUNT).to(tl.uint64) >> 32).to(tl.int64)
    word = tl.load(constants + tl.load(constants + WORDS_AT) + index).to(tl.uint64)
    hits = word >> (hashed & 63)
    for probe in tl.static_range(1, PROBES):
        hits &= word >> (hashed >> 6 * probe & 63)
    is_refused = (hits & 1).to(tl.int64) < tl.load(constants + feature_at + IS_FILTERED)
    return tl.where(
        is_refused, tl.load(constants + feature_at + DEFAULT_KEY), robe_key(ids, feature_at + SALT, constants)
    )


@triton.jit
def identity_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    return ids


@triton.jit
def table_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return 2 * keys


@triton.jit
def ranked_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """A table with its unread rows left out. The constants are each row's new number."""
    return 2 * tl.load(constants + keys).to(tl.int64)


@triton.jit
def lma_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    span = constants + tl.load(constants + LMA_SPANS_AT) + 2 * features
    signed_ids = constants + tl.load(constants + LMA_IDS_AT)
    step = tl.load(constants + LMA_FIRST_STEP)
    row = tl.load(span) + tl.zeros_like(ids)
    end = tl.load(span + 1)
    while step > 0:
        probe = tl.minimum(row + step, end)
        row = tl.where((probe < end) & (tl.load(signed_ids + probe) <= ids), probe, row)
        step //= 2
    fallback_key = robe_key(ids, features + LMA_HEADER, constants)
    fallback_key = tl.where(
        (fallback_key > 0) & (fallback_key <= tl.load(constants + LMA_COUNT)), -1 - fallback_key, fallback_key
    )
    return tl.where((row < end) & (tl.load(signed_ids + row) == ids), row + 1, fallback_key)


@triton.jit
def lma_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    bands = tl.load(constants + LMA_BANDS).to(tl.int32)
    has_signature = (keys > 0) & (keys <= tl.load(constants + LMA_COUNT))
    at = tl.load(constants + LMA_BANDS_AT) + (keys - 1) * bands + chunk_index % bands
    words = tl.where(has_signature, tl.load(constants + at, has_signature, other=0), keys)
    return robe_code(words, chunk_index, constants, slots)


@triton.jit
def _low_bits(word: tl.tensor, width: tl.tensor) -> tl.tensor:
    return word - (word >> width << width)


@triton.jit
def _read_bits(constants: tl.tensor, at: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The field that starts at a bit's place. Most lie within one word, and so take one load."""
    shift = at & 63
    low = tl.load(constants + (at >> 6)).to(tl.uint64) >> shift.to(tl.uint64)
    high = tl.load(constants + (at >> 6) + 1, shift + width > 64, other=0) << 1 << (63 - shift)
    return _low_bits(low.to(tl.int64) | high, width)


@triton.jit
def row_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    step = tl.load(constants + STAGES_STEP)
    min_stages = tl.load(constants + MIN_STAGES)
    sum_bits = tl.load(constants + SUM_BITS)
    index = tl.where(step > 0, ids >> 5, 0)
    tiers = tl.load(constants + TIERS_AT + index)
    shift = 2 * (ids & 31)
    before = _low_bits(tiers, shift)
    before = (before & PAIRS) + (before >> 2 & PAIRS)
    earlier = _read_bits(constants, tl.load(constants + SUMS_AT) + index * sum_bits, sum_bits)
    earlier += ((before + (before >> 4)) & NIBBLES) * BYTES >> 56
    chunks = tl.load(constants + ROW_CHUNKS)
    codes_before = (min_stages * ids + step * earlier) * chunks
    at = tl.load(constants + CODES_AT) + codes_before * tl.load(constants + ROW_BITS)
    return at << COUNT_BITS | (min_stages + step * (tiers >> shift & 3)) * chunks


@triton.jit
def packed_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    bits = tl.load(constants + ROW_BITS)
    size = tl.full([], 1, tl.int64) << bits
    has_code = chunk_index < _low_bits(keys, COUNT_BITS)
    at = tl.where(has_code, (keys >> COUNT_BITS) + chunk_index * bits, 0)
    return 2 * (chunk_index * (size + 1) + tl.where(has_code, _read_bits(constants, at, bits), size))


@triton.jit
def retrieved_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    header = constants + features * CODES_PER_FEATURE
    hashed = robe_key(ids, features * CODES_PER_FEATURE + CODES_SALT, constants)
    shard = ((hashed.to(tl.uint64) >> 32) * tl.load(header + SHARDS).to(tl.uint64) >> 32).to(tl.int64)
    shard_at = constants + tl.load(header + SHARDS_AT) + shard
    entry = tl.load(shard_at)
    start = entry >> SEED_BITS
    third = (tl.load(shard_at + 1) >> SEED_BITS) - start
    seed = _low_bits(entry, SEED_BITS).to(tl.uint64)
    word = ((hashed.to(tl.uint64) ^ (seed * GOLDEN)) * SLOT_MULTIPLIER).to(tl.int64)
    cell_bits = tl.load(header + CELL_BITS)
    code_bits = tl.load(header + CODE_BITS)
    value = _low_bits(hashed << code_bits, cell_bits)
    for probe in tl.static_range(CELL_PROBES):
        draw = _low_bits(word >> (64 - PLACE_BITS * (probe + 1)), PLACE_BITS)
        cell = start * CELL_PROBES + third * probe + (draw * third >> PLACE_BITS)
        value ^= _read_bits(constants, tl.load(header + CELLS_AT) + cell * cell_bits, cell_bits)
    known = value << 32 | tl.load(header + KNOWN_KEY)
    return tl.where(value >> code_bits == 0, known, tl.load(header + UNKNOWN_KEY))


@triton.jit
def retrieved_code(
    keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor
) -> tl.tensor:
    bits = _low_bits(keys, WIDTH_BITS)
    first = _low_bits(keys, 32) >> WIDTH_BITS
    code = _low_bits(keys >> (32 + chunk_index * bits), bits)
    return 2 * (first + (chunk_index.to(tl.int64) << bits) + chunk_index + code)


@triton.jit
def uma_key(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    return ids + tl.load(constants + UMA_ID_OFFSET)


@triton.jit
def uma_signature(ids: tl.tensor, features: tl.tensor, constants: tl.tensor) -> tl.tensor:
    return tl.load(constants + tl.load(constants + UMA_SIGNATURES_AT) + ids)


@triton.jit
def _uma_hash(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor) -> tl.tensor:
    bits = tl.load(constants + UMA_KEY_BITS)
    fields = tl.load(constants + UMA_FIELDS)
    picked = tl.where(fields > 0, 0, keys)
    left = fields
    while left > 0:
        left -= 1
        field = keys >> tl.load(constants + UMA_HEADER + chunk_index * fields + left)
        picked = (picked << bits) | (field - (field >> bits << bits))
    modulus = tl.load(constants)
    word = picked * tl.load(constants + 3) + chunk_index * tl.load(constants + 2) + tl.load(constants + 1)
    rest = word % modulus  # takes the word's sign
    return tl.where(rest < 0, rest + modulus, rest).to(tl.uint64)


@triton.jit
def uma_code(keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return 2 * (_uma_hash(keys, chunk_index, constants) % slots.to(tl.uint64))


@triton.jit
def uma_sign_code(
    keys: tl.tensor, chunk_index: tl.tensor, constants: tl.tensor, slots: tl.tensor
) -> tl.tensor:
    word = (_uma_hash(keys, chunk_index, constants) * SIGN_FACTOR + SIGN_TERM) % SIGN_MODULUS
    for fold in tl.static_range(6):
        word ^= word >> (32 >> fold)
    return (word & 1) ^ 1


class Scheme(NamedTuple):
    key_of: Any
    code_of: Any


SCHEMES = {
    "robe": Scheme(robe_key, robe_code),
    "admitted robe": Scheme(admitted_key, robe_code),
    "table": Scheme(identity_key, table_code),
    "ranked table": Scheme(identity_key, ranked_code),
    "lma": Scheme(lma_key, lma_code),
    "row codes": Scheme(row_key, packed_code),
    "id codes": Scheme(retrieved_key, retrieved_code),
    "uma": Scheme(uma_key, uma_code),
    "uma signs": Scheme(uma_key, uma_sign_code),
    "uma lma": Scheme(uma_signature, uma_code),
    "uma lma signs": Scheme(uma_signature, uma_sign_code),
}


def keying(lookup: Lookup) -> dict[str, Any]:
    """The arguments of every kernel that turns ids into keys."""
    first_id = None if lookup.rows is None else lookup.first_id
    key_of = SCHEMES[lookup.scheme].key_of
    return {"padding": lookup.padding_idx, "rows": lookup.rows, "first_id": first_id, "KEY_OF": key_of}


@triton.jit
def number_rows(ids: tl.tensor, rows: tl.tensor, first_id: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each id's row, or 0 if it has none, and whether it has one."""
    numbers = ids - first_id
    inside = numbers.to(tl.uint64) < rows.to(tl.uint64)
    return tl.where(inside, numbers, 0), inside


def addressing(lookup: Lookup, numel: int) -> dict[str, Any]:
    """The arguments of every kernel that finds a key's vector in the memory."""
    return {
        "slots": slot_count(lookup, numel),
        "scale": lookup.scale,
        "CODE_OF": SCHEMES[lookup.scheme].code_of,
        "CODE": TRITON_DTYPES[code_dtype(numel)],
        "DIM": lookup.dim,
        "CHUNK": lookup.chunk,
        "ALIGN": lookup.align,
        "SIGNED": lookup.signed,
    }


def row_addressing(lookup: Lookup, numel: int, width: int | None) -> dict[str, Any]:
    """As `addressing`, for kernels that call `row_code`. With a width, each row of a chunk is a chunk."""
    if width is None:
        return addressing(lookup, numel) | {"CHUNK_ROWS": 1, "ALIGN_ROWS": 1}
    rows = {"CHUNK_ROWS": lookup.chunk // width, "ALIGN_ROWS": lookup.align // width}
    return addressing(lookup, numel) | {"CHUNK": width, "ALIGN": width} | rows


ROW_CODING = ("slots", "CODE_OF", "CODE", "CHUNK_ROWS", "ALIGN_ROWS", "VECTOR_ROWS")


def row_coding(lookup: Lookup, numel: int, width: int | None) -> dict[str, Any]:
    """The arguments of a kernel that finds each of a vector's rows, and reads none."""
    found = row_addressing(lookup, numel, width)
    found["VECTOR_ROWS"] = ceil_div(lookup.dim, found["CHUNK"])
    return {name: found[name] for name in ROW_CODING}


@triton.jit
def row_code(
    keys: tl.tensor,
    index: tl.tensor,
    constants: tl.tensor,
    slots: tl.tensor,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    ALIGN_ROWS: tl.constexpr,
) -> tl.tensor:
    """`2 * row + negative`, for the row with this index among those of a key's vector."""
    code = CODE_OF(keys, index // CHUNK_ROWS, constants, slots).to(CODE)
    if CHUNK_ROWS != 1 or ALIGN_ROWS != 1:
        code = 2 * ((code >> 1) * ALIGN_ROWS + index % CHUNK_ROWS) + (code & 1)
    return code


@triton.jit
def with_sign(values: tl.tensor, code: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        values = values * (1 - 2 * (code & 1)).to(values.dtype)
    return values


@triton.jit
def number_pieces(
    PER_PROGRAM: tl.constexpr, PIECES: tl.constexpr, ITEM: tl.constexpr = tl.int32
) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of (item, piece) pairs. Only the scalar part needs 64 bits."""
    first = tl.program_id(0).to(tl.int64) * PER_PROGRAM
    local = (first % PIECES).to(tl.uint32) + tl.arange(0, PER_PROGRAM).to(tl.uint32)
    return (first // PIECES).to(ITEM) + (local // PIECES).to(ITEM), (local % PIECES).to(tl.int32)


@triton.jit
def piece_columns(
    piece: tl.tensor, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, CHUNK_PIECES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """[pieces, WIDTH]: each element's place in its chunk and in its vector, and whether it exists."""
    within = (piece % CHUNK_PIECES * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    columns = (piece // CHUNK_PIECES * CHUNK)[:, None] + within
    exists = tl.full(columns.shape, True, tl.int1)
    if CHUNK % WIDTH != 0 or DIM % CHUNK != 0:
        exists = (within < CHUNK) & (columns < DIM)
    return within, columns, exists
