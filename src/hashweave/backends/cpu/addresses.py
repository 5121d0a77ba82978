"""The schemes' functions. Kernels call `key_of` and `code_of` with a scheme's name as a constant."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.extending import intrinsic, overload

from hashweave.backends.cpu.vectors import prefetch_near
from hashweave.jit import helper
from hashweave.schemes import admission, codes, lma, packed_codes, static_function, uma
from hashweave.schemes.hashing import GOLDEN, MIX_FIRST, MIX_SECOND, SLOT_MULTIPLIER

_LOW_BITS_OF_PAIRS = 0x5555555555555555


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, words: builder.ctpop(words[0])


@intrinsic
def _draw_below_twice(_: Any, word: Any, slots: Any) -> Any:
    """The upper half of `word * 2 * slots`. For 32-bit `slots`, in a form that vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        i64 = ir.IntType(64)
        i128 = ir.IntType(128)
        bits = arguments[0]
        factor = builder.add(arguments[1], arguments[1])
        if slots.bitwidth == 64:
            product = builder.mul(builder.zext(bits, i128), builder.zext(factor, i128))
            return builder.trunc(builder.lshr(product, i128(64)), i64)
        factor = builder.zext(factor, i64)
        high = builder.mul(builder.lshr(bits, i64(32)), factor)
        low = builder.mul(builder.and_(bits, i64(2**32 - 1)), factor)
        return builder.lshr(builder.add(high, builder.lshr(low, i64(32))), i64(32))

    return types.int64(types.uint64, slots), generate


@helper
def robe_key(id_: int, feature: int, constants: np.ndarray) -> int:
    word = uint64(id_ ^ constants[uint64(feature)])
    word = (word ^ (word >> uint64(30))) * uint64(MIX_FIRST)
    word = (word ^ (word >> uint64(27))) * uint64(MIX_SECOND)
    return int64(word ^ (word >> uint64(31)))


@helper
def robe_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    word = (uint64(key) ^ (uint64(chunk_index) * uint64(GOLDEN))) * uint64(SLOT_MULTIPLIER)
    return _draw_below_twice(word, slots)


@helper
def admitted_key(id_: int, feature: int, constants: np.ndarray) -> int:
    feature_at = feature * admission.PER_FEATURE
    hashed = uint64(robe_key(id_, feature_at + admission.FILTER_SALT, constants))
    index = (hashed >> uint64(32)) * uint64(constants[admission.WORD_COUNT]) >> uint64(32)
    lacking = ~uint64(constants[uint64(constants[admission.WORDS_AT]) + index])
    misses = uint64(0)
    for probe in range(admission.PROBES):
        misses |= lacking >> (hashed >> uint64(6 * probe) & uint64(63))
    key = robe_key(id_, feature_at + admission.SALT, constants)
    default = constants[uint64(feature_at + admission.DEFAULT_KEY)]
    return default if misses & uint64(constants[uint64(feature_at + admission.IS_FILTERED)]) else key


@helper
def identity_key(id_: int, feature: int, constants: np.ndarray) -> int:
    return int64(id_)


@helper
def table_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    return 2 * key


@helper
def lma_key(id_: int, feature: int, constants: np.ndarray) -> int:
    span = constants[lma.SPANS_AT] + 2 * feature
    ids_at = constants[lma.IDS_AT]
    row = constants[uint64(span)]
    left = constants[uint64(span + 1)] - constants[uint64(span)]
    while left > 1:
        half = left >> 1
        row += half * (constants[uint64(ids_at + row + half)] <= id_)
        left -= half
    if left and constants[uint64(ids_at + row)] == id_:
        return row + 1
    fallback_key = robe_key(id_, feature + lma.HEADER, constants)
    return ~fallback_key if 0 < fallback_key <= constants[lma.COUNT] else fallback_key


@helper
def lma_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    if 0 < key <= constants[lma.COUNT]:
        bands = constants[lma.BANDS]
        band = chunk_index if chunk_index < bands else chunk_index % bands
        key = constants[uint64(constants[lma.BANDS_AT] + (key - 1) * bands + band)]
    return robe_code(key, chunk_index, constants, slots)


@intrinsic
def _word_at_byte(_: Any, words: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(words)(context, builder, arguments[0]).data
        pointer = builder.gep(builder.bitcast(data, ir.IntType(8).as_pointer()), [arguments[1]])
        return builder.load(builder.bitcast(pointer, data.type), align=1)

    return types.int64(words, types.int64), generate


@helper
def _bits_from(constants: np.ndarray, at: int) -> int:
    """A word whose low 56 bits are those from a bit's place on."""
    return _word_at_byte(constants, at >> 3) >> (at & 7)


@helper
def row_key(id_: int, feature: int, constants: np.ndarray) -> int:
    step = constants[packed_codes.STEP]
    min_stages = constants[packed_codes.MIN_STAGES]
    sum_bits = constants[packed_codes.SUM_BITS]
    index = id_ >> 5 if step else 0
    tiers = constants[uint64(packed_codes.HEADER + index)]
    shift = 2 * (id_ & 31)
    before = tiers & (1 << shift) - 1
    earlier = _bits_from(constants, constants[packed_codes.SUMS_AT] + index * sum_bits) & (1 << sum_bits) - 1
    earlier += count_ones(before) + count_ones(before >> 1 & _LOW_BITS_OF_PAIRS)
    chunks = constants[packed_codes.CHUNKS]
    codes_before = (min_stages * id_ + step * earlier) * chunks
    at = constants[packed_codes.CODES_AT] + codes_before * constants[packed_codes.BITS]
    prefetch_near(constants, at >> 6)
    return at << packed_codes.COUNT_BITS | (min_stages + step * (tiers >> shift & 3)) * chunks


@helper
def packed_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    bits = constants[packed_codes.BITS]
    size = 1 << bits
    has_code = chunk_index < key & 2**packed_codes.COUNT_BITS - 1
    at = (key >> packed_codes.COUNT_BITS) + chunk_index * bits if has_code else 0
    code = _bits_from(constants, at) & size - 1
    return 2 * (chunk_index * (size + 1) + (code if has_code else size))


@helper
def _cell_places(hashed: int, feature: int, constants: np.ndarray) -> tuple[int, int, int]:
    """The bits at which a key's three cells start."""
    header = feature * codes.PER_FEATURE
    shard = (uint64(hashed) >> uint64(32)) * uint64(constants[uint64(header + codes.SHARDS)]) >> uint64(32)
    shard_at = uint64(constants[uint64(header + codes.SHARDS_AT)]) + shard
    start = constants[shard_at] >> static_function.SEED_BITS
    third = (constants[shard_at + uint64(1)] >> static_function.SEED_BITS) - start
    seed = uint64(constants[shard_at] & 2**static_function.SEED_BITS - 1)
    word = int64((uint64(hashed) ^ seed * uint64(GOLDEN)) * uint64(SLOT_MULTIPLIER))
    cell_bits = constants[uint64(header + codes.CELL_BITS)]
    first = constants[uint64(header + codes.CELLS_AT)] + static_function.PROBES * start * cell_bits
    return (
        first + _cell_in_third(word, 0, third) * cell_bits,
        first + _cell_in_third(word, 1, third) * cell_bits,
        first + _cell_in_third(word, 2, third) * cell_bits,
    )


@helper
def _cell_in_third(word: int, probe: int, third: int) -> int:
    draw = word >> 64 - static_function.PLACE_BITS * (probe + 1) & 2**static_function.PLACE_BITS - 1
    return probe * third + (draw * third >> static_function.PLACE_BITS)


@helper
def retrieved_key(id_: int, feature: int, constants: np.ndarray) -> int:
    header = feature * codes.PER_FEATURE
    hashed = robe_key(id_, header + codes.SALT, constants)
    code_bits = constants[uint64(header + codes.CODE_BITS)]
    value = hashed << code_bits
    for at in _cell_places(hashed, feature, constants):
        value ^= _bits_from(constants, at)
    value &= (1 << constants[uint64(header + codes.CELL_BITS)]) - 1
    known = value << 32 | constants[uint64(header + codes.KNOWN_KEY)]
    unknown = constants[uint64(header + codes.UNKNOWN_KEY)]
    return unknown if value >> code_bits else known


@helper
def _prefetch_cells(id_: int, feature: int, constants: np.ndarray) -> None:
    hashed = robe_key(id_, feature * codes.PER_FEATURE + codes.SALT, constants)
    for at in _cell_places(hashed, feature, constants):
        prefetch_near(constants, at >> 6)


@helper
def _prefetch_row_codes(id_: int, feature: int, constants: np.ndarray) -> None:
    if 0 <= id_ < constants[packed_codes.ROWS]:  # one past the last offset was not checked
        row_key(id_, feature, constants)


@helper
def retrieved_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    bits = key & 2**codes.WIDTH_BITS - 1
    first = (key & 2**32 - 1) >> codes.WIDTH_BITS
    code = key >> 32 + chunk_index * bits & (1 << bits) - 1
    return 2 * (first + (chunk_index << bits) + chunk_index + code)


@helper
def uma_key(id_: int, feature: int, constants: np.ndarray) -> int:
    return int64(uint64(id_) + uint64(constants[uma.ID_OFFSET]))


@helper
def uma_signature(id_: int, feature: int, constants: np.ndarray) -> int:
    return constants[uint64(constants[uma.SIGNATURES_AT] + id_)]


@helper
def _uma_hash(key: int, chunk_index: int, constants: np.ndarray) -> int:
    bits = constants[uma.KEY_BITS]
    fields = constants[uma.FIELDS]
    picked = 0 if fields else key
    for field in range(fields):
        shift = constants[uint64(uma.HEADER + chunk_index * fields + field)]
        picked |= (key >> shift & (1 << bits) - 1) << bits * field
    # Unsigned, since the compiler may assume that signed arithmetic does not wrap.
    word = uint64(picked) * uint64(constants[3]) + uint64(chunk_index) * uint64(constants[2])
    return int64(word + uint64(constants[1])) % constants[0]


@helper
def uma_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    return 2 * int64(uint64(_uma_hash(key, chunk_index, constants)) % uint64(slots))


@helper
def uma_sign_code(key: int, chunk_index: int, constants: np.ndarray, slots: int) -> int:
    word = uint64(_uma_hash(key, chunk_index, constants)) * uint64(uma.SIGN_FACTOR) + uint64(uma.SIGN_TERM)
    return ~count_ones(word % uint64(uma.SIGN_MODULUS)) & 1


@helper
def row_code(chunk_code: int, index: int, chunk_rows: int, align_rows: int) -> int:
    """`2 * row + negative`, for the row with this index among a vector's, from the code of its chunk."""
    return 2 * ((chunk_code >> 1) * align_rows + index % chunk_rows) + (chunk_code & 1)


SCHEMES = {
    "robe": (robe_key, robe_code),
    "admitted robe": (admitted_key, robe_code),
    "table": (identity_key, table_code),
    "lma": (lma_key, lma_code),
    "row codes": (row_key, packed_code),
    "id codes": (retrieved_key, retrieved_code),
    "uma": (uma_key, uma_code),
    "uma signs": (uma_key, uma_sign_code),
    "uma lma": (uma_signature, uma_code),
    "uma lma signs": (uma_signature, uma_sign_code),
}

# For schemes whose keys and codes are read from large constants.
PREFETCHERS = {"row codes": _prefetch_row_codes, "id codes": _prefetch_cells}


def prefetch_codes(scheme: str, id_: int, feature: int, constants: np.ndarray) -> None:
    """Ask for what `key_of` and `code_of` will read for an id."""


def key_of(scheme: str, id_: int, feature: int, constants: np.ndarray) -> int:
    return SCHEMES[scheme][0](id_, feature, constants)


def code_of(scheme: str, key: int, chunk_index: int, constants: np.ndarray, slots: int | np.int32) -> int:
    return SCHEMES[scheme][1](key, chunk_index, constants, slots)


# A kernel that closed over the functions themselves could not be found again in the disk cache.
@overload(key_of, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _bind_key_of(scheme: Any, id_: Any, feature: Any, constants: Any) -> Any:
    function = SCHEMES[scheme.literal_value][0]
    return lambda scheme, id_, feature, constants: function(id_, feature, constants)


@overload(code_of, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _bind_code_of(scheme: Any, key: Any, chunk_index: Any, constants: Any, slots: Any) -> Any:
    function = SCHEMES[scheme.literal_value][1]
    return lambda scheme, key, chunk_index, constants, slots: function(key, chunk_index, constants, slots)


@overload(prefetch_codes, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _bind_prefetch_codes(scheme: Any, id_: Any, feature: Any, constants: Any) -> Any:
    function = PREFETCHERS.get(scheme.literal_value)
    if function is None:
        return lambda scheme, id_, feature, constants: None
    return lambda scheme, id_, feature, constants: function(id_, feature, constants)
