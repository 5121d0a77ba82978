"""Address functions, on int64 tensors that stand for unsigned words."""

from collections.abc import Callable

import torch
from torch import Tensor

from hashweave.backends.lookup import Lookup, chunk_count, side_by_side, slot_count
from hashweave.schemes import admission, codes, lma, packed_codes, static_function, uma
from hashweave.schemes.hashing import GOLDEN, SLOT_MULTIPLIER, as_int64, mix_tensor, shift_right

_LOW_HALF = 2**32 - 1


def _multiply_high(word: Tensor, factor: int) -> Tensor:
    """The upper 64 bits of the 128-bit product, by long multiplication in halves."""
    high = shift_right(word, 32)
    low = word & _LOW_HALF
    factor_high = factor // 2**32
    factor_low = factor % 2**32
    middle = high * factor_low + shift_right(low * factor_low, 32)
    carry = shift_right(low * factor_high + (middle & _LOW_HALF), 32)
    return high * factor_high + shift_right(middle, 32) + carry


def robe_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    return mix_tensor(ids ^ constants[features])


def robe_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    return _multiply_high((keys ^ (chunk_index * as_int64(GOLDEN))) * as_int64(SLOT_MULTIPLIER), 2 * slots)


def admitted_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    feature_at = features * admission.PER_FEATURE
    hashed = robe_key(ids, feature_at + admission.FILTER_SALT, constants)
    index = shift_right(shift_right(hashed, 32) * constants[admission.WORD_COUNT], 32)
    lacking = ~constants[constants[admission.WORDS_AT] + index]
    misses = torch.zeros_like(hashed)
    for probe in range(admission.PROBES):
        misses = misses | torch.bitwise_right_shift(lacking, (hashed >> 6 * probe) & 63)
    is_refused = (misses & constants[feature_at + admission.IS_FILTERED]) != 0
    return torch.where(
        is_refused,
        constants[feature_at + admission.DEFAULT_KEY],
        robe_key(ids, feature_at + admission.SALT, constants),
    )


def identity_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    return ids


def table_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    return 2 * keys


def lma_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    signed_ids = constants[lma.COUNT]
    ids_at = constants[lma.IDS_AT]
    spans_at = constants[lma.SPANS_AT]
    fallback_key = robe_key(ids, features + lma.HEADER, constants)
    fallback_key = torch.where((fallback_key > 0) & (fallback_key <= signed_ids), ~fallback_key, fallback_key)
    # With the ids' shape, since torch 2.11 cannot export a constant index here.
    span_at = spans_at + 2 * features + torch.zeros_like(ids)
    row = constants[span_at]
    end = constants[span_at + 1]
    for bit in reversed(range(constants.shape[0].bit_length())):
        probe = torch.minimum(row + 2**bit, end)
        row = torch.where((probe < end) & (constants[ids_at + probe] <= ids), probe, row)
    return torch.where((row < end) & (constants[ids_at + row] == ids), row + 1, fallback_key)


def lma_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    bands = constants[lma.BANDS]
    has_signature = (keys > 0) & (keys <= constants[lma.COUNT])
    at = constants[lma.BANDS_AT] + (keys - 1) * bands + chunk_index % bands
    words = torch.where(has_signature, constants[torch.where(has_signature, at, 0)], keys)
    return robe_code(words, chunk_index, constants, slots)


def _read_bits(constants: Tensor, at: Tensor, width: Tensor) -> Tensor:
    """The field that starts at a bit's place. A mask undoes the sign that a shift brings in."""
    shift = at & 63
    low = torch.bitwise_right_shift(constants[at >> 6], shift) & ~(_power_of_two(63 - shift) * -2)
    high = constants[(at >> 6) + 1] * _power_of_two(63 - shift) * 2
    return (low | high) & (_power_of_two(width) - 1)


def _power_of_two(exponent: Tensor) -> Tensor:
    return torch.bitwise_left_shift(torch.ones_like(exponent), exponent)  # ONNX has no `<<` of two tensors


def _sum_of_tiers(word: Tensor) -> Tensor:
    word = (word & packed_codes.PAIRS) + ((word >> 2) & packed_codes.PAIRS)
    return ((word + (word >> 4)) & packed_codes.NIBBLES) * packed_codes.BYTES >> 56


def row_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    step = constants[packed_codes.STEP]
    min_stages = constants[packed_codes.MIN_STAGES]
    sum_bits = constants[packed_codes.SUM_BITS]
    index = (ids >> 5) * (step > 0)
    tiers = constants[packed_codes.HEADER + index]
    shift = 2 * (ids & 31)
    earlier = _read_bits(constants, constants[packed_codes.SUMS_AT] + index * sum_bits, sum_bits)
    earlier = earlier + _sum_of_tiers(tiers & (_power_of_two(shift) - 1))
    chunks = constants[packed_codes.CHUNKS]
    codes_before = (min_stages * ids + step * earlier) * chunks
    at = constants[packed_codes.CODES_AT] + codes_before * constants[packed_codes.BITS]
    stages = min_stages + step * (torch.bitwise_right_shift(tiers, shift) & 3)
    return at * 2**packed_codes.COUNT_BITS + stages * chunks


def packed_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    bits = constants[packed_codes.BITS]
    size = _power_of_two(bits)
    has_code = chunk_index < (keys & (2**packed_codes.COUNT_BITS - 1))
    at = ((keys >> packed_codes.COUNT_BITS) + chunk_index * bits) * has_code
    return 2 * (chunk_index * (size + 1) + torch.where(has_code, _read_bits(constants, at, bits), size))


def retrieved_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    feature_at = features * codes.PER_FEATURE
    hashed = robe_key(ids, feature_at + codes.SALT, constants)
    shard = shift_right(shift_right(hashed, 32) * constants[feature_at + codes.SHARDS], 32)
    shard_at = constants[feature_at + codes.SHARDS_AT] + shard
    start = constants[shard_at] >> static_function.SEED_BITS
    third = (constants[shard_at + 1] >> static_function.SEED_BITS) - start
    seed = constants[shard_at] & (2**static_function.SEED_BITS - 1)
    word = (hashed ^ (seed * as_int64(GOLDEN))) * as_int64(SLOT_MULTIPLIER)
    cell_bits = constants[feature_at + codes.CELL_BITS]
    value = torch.zeros_like(hashed)
    for probe in range(static_function.PROBES):
        draw = (word >> 64 - static_function.PLACE_BITS * (probe + 1)) & (2**static_function.PLACE_BITS - 1)
        cell = static_function.PROBES * start + probe * third + (draw * third >> static_function.PLACE_BITS)
        at = constants[feature_at + codes.CELLS_AT] + cell * cell_bits
        value = value ^ _read_bits(constants, at, cell_bits)
    code_bits = constants[feature_at + codes.CODE_BITS]
    value = value ^ (hashed * _power_of_two(code_bits) & (_power_of_two(cell_bits) - 1))
    known = value * 2**32 + constants[feature_at + codes.KNOWN_KEY]
    return torch.where(value < _power_of_two(code_bits), known, constants[feature_at + codes.UNKNOWN_KEY])


def retrieved_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    bits = keys & (2**codes.WIDTH_BITS - 1)
    size = _power_of_two(bits)
    first = (keys & _LOW_HALF) >> codes.WIDTH_BITS
    code = torch.bitwise_right_shift(keys, 32 + chunk_index * bits) & (size - 1)
    return 2 * (first + chunk_index * (size + 1) + code)


def uma_key(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    return ids + constants[uma.ID_OFFSET]


def uma_signature(ids: Tensor, features: Tensor, constants: Tensor) -> Tensor:
    return constants[constants[uma.SIGNATURES_AT] + ids]


def _uma_hash(keys: Tensor, chunk_index: Tensor, constants: Tensor) -> Tensor:
    bits = constants[uma.KEY_BITS]
    fields = constants[uma.FIELDS]
    picked = torch.zeros_like(keys + chunk_index)
    for field in range(uma.MAX_KEY_BITS):
        in_use = fields > field
        shift = constants[torch.where(in_use, uma.HEADER + chunk_index * fields + field, 0)] * in_use
        taken = torch.bitwise_right_shift(keys, shift) & (_power_of_two(bits) - 1)
        picked = picked | taken * in_use * _power_of_two(bits * field * in_use)
    keys = torch.where(fields > 0, picked, keys)
    return (keys * constants[3] + chunk_index * constants[2] + constants[1]) % constants[0]


def uma_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    return 2 * (_uma_hash(keys, chunk_index, constants) % slots)


def uma_sign_code(keys: Tensor, chunk_index: Tensor, constants: Tensor, slots: int) -> Tensor:
    word = _uma_hash(keys, chunk_index, constants) * uma.SIGN_FACTOR + uma.SIGN_TERM
    word = (word % uma.SIGN_MODULUS + (word < 0) * (2**64 % uma.SIGN_MODULUS)) % uma.SIGN_MODULUS
    for shift in (32, 16, 8, 4, 2, 1):
        word = word ^ (word >> shift)
    return ~word & 1


SCHEMES: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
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


def locate(
    ids: Tensor, features: Tensor, constants: Tensor | None, lookup: Lookup, numel: int
) -> tuple[Tensor, Tensor]:
    """The address of every element of the ids' vectors, and its sign. Both are int64 [..., stages * dim]."""
    lookup = side_by_side(lookup)
    chunk_index = torch.arange(chunk_count(lookup), device=ids.device)
    key_of, code_of = SCHEMES[lookup.scheme]
    ids = ids.long()
    if lookup.rows is not None:
        ids = (ids - lookup.first_id).clamp(0, lookup.rows - 1)  # the callers check those that count
    keys = key_of(ids, features, constants)
    column = torch.arange(lookup.dim, device=ids.device)
    found = code_of(keys[..., None], chunk_index, constants, slot_count(lookup, numel))
    found = found.index_select(-1, column // lookup.chunk)
    return (found >> 1) * lookup.align + column % lookup.chunk, 1 - 2 * (found & int(lookup.signed))
