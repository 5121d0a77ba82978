"""The gradient of the per-sample weights: each id's vector, dotted with its bag's gradient."""

import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import addressing, piece_columns, with_sign
from hashweave.backends.cuda.entries import list_entries, load_shares
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces, launch
from hashweave.backends.lookup import Bags, Lookup, sum_dtype

_LOADS_PER_THREAD = 4


@triton.jit(do_not_specialize=["entry_count", "slots"])
def weights_gradient_kernel(
    dots: tl.tensor,
    grad: tl.tensor,
    memory: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    constants: tl.tensor,
    entry_count: tl.int32,
    slots: tl.tensor,
    scale: tl.float64,
    UNIT: tl.constexpr,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK_PIECES: tl.constexpr,
    PIECES: tl.constexpr,
    TILE_IDS: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * TILE_IDS + tl.arange(0, TILE_IDS)
    live = entry < entry_count
    source = tl.load(sources + entry, live, other=-1)
    key = tl.load(keys + entry, live, other=0)
    products = tl.zeros([TILE_IDS, WIDTH], dots.dtype.element_ty)
    for index in range(PIECES):
        piece = tl.full([TILE_IDS], index, tl.int32)
        within, columns, exists = piece_columns(piece, DIM, CHUNK, WIDTH, CHUNK_PIECES)
        code = CODE_OF(key, piece // CHUNK_PIECES, constants, slots).to(CODE)[:, None]
        vectors = tl.load(memory + ((code >> 1) * ALIGN + within), (source >= 0)[:, None] & exists, other=0)
        values = load_shares(grad, None, None, None, UNIT, entry, source, columns, exists, products.dtype)
        products += with_sign(vectors.to(products.dtype), code, SIGNED) * values
    tl.store(dots + entry, tl.sum(products, 1) * tl.full([], scale, products.dtype), live)


def weights_gradient(grad: Tensor, memory: Tensor, bags: Bags, lookup: Lookup) -> Tensor:
    dtype = sum_dtype(memory.dtype)
    entries = list_entries(grad, None, dtype, bags._replace(weights=None), lookup, grouped=False)
    dots = grad.new_zeros(bags.ids.shape, dtype=dtype)
    entry_count = min(len(entries.keys), dots.numel())
    pieces = cut_into_pieces(lookup)
    tile_ids = pieces.per_warp(memory.element_size()) * WARPS * _LOADS_PER_THREAD
    launch(
        weights_gradient_kernel,
        ceil_div(entry_count, tile_ids),
        dots,
        entries.grad,
        memory.contiguous(),
        entries.keys,
        entries.sources,
        bags.constants,
        entry_count,
        UNIT=entries.unit,
        **addressing(lookup, memory.numel()),
        **pieces.constexprs(),
        TILE_IDS=tile_ids,
    )
    return dots
