"""The scatter without a race, for deterministic mode: sort chunks by slot, then sum runs.

Each thread sums a stretch of the sorted chunks. A slot's run that starts inside the stretch is added to
the target, and no other thread adds to that slot in this launch. The stretch's first run may have begun
earlier, so it is carried to a next, shorter round. One hot slot thus costs no more than many cold ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hashweave.backends.cuda.addresses import number_pieces, row_code, row_coding, with_sign
from hashweave.backends.cuda.entries import Entries, load_shares
from hashweave.backends.cuda.launch import WARPS, ceil_div, cut_into_pieces, launch, unfilled
from hashweave.backends.lookup import Bags, Lookup, code_dtype

# A round that does not fill the GPU takes as long as one thread does, so its stretches are shorter.
_LONG_STRETCH = 16
_SHORT_STRETCH = 7
_FILLS_THE_GPU = 2**19  # chunks
_CODES_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["entry_count", "slots"])
def codes_kernel(
    codes: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    constants: tl.tensor,
    entry_count: tl.int32,
    slots: tl.tensor,
    CODE_OF: tl.constexpr,
    CODE: tl.constexpr,
    CHUNK_ROWS: tl.constexpr,
    ALIGN_ROWS: tl.constexpr,
    VECTOR_ROWS: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
) -> None:
    entry, chunk_index = number_pieces(PER_PROGRAM, VECTOR_ROWS)
    live = entry < entry_count
    key = tl.load(keys + entry, live, other=0)
    code = row_code(key, chunk_index, constants, slots, CODE_OF, CODE, CHUNK_ROWS, ALIGN_ROWS)
    code = tl.where(tl.load(sources + entry, live, other=-1) >= 0, code, -1)
    tl.store(codes + tl.program_id(0).to(tl.int64) * PER_PROGRAM + tl.arange(0, PER_PROGRAM), code, live)


@triton.jit(do_not_specialize=["count", "code_stride", "window"])
def sum_runs_kernel(
    target: tl.tensor,
    carried_out: tl.tensor,
    carried_in: tl.tensor,
    codes: tl.tensor,
    origins: tl.tensor,
    grad: tl.tensor,
    winners: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    count: tl.int64,
    code_stride: tl.int64,
    window: tl.int32,
    scale: tl.float64,
    UNIT: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ALIGN: tl.constexpr,
    SIGNED: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    STRETCH: tl.constexpr,
    TILE_PIECES: tl.constexpr,
) -> None:
    """The first round reads the gradient through `origins`; later ones read `carried_in`."""
    CHUNKS: tl.constexpr = (DIM + CHUNK - 1) // CHUNK
    stretch, piece = number_pieces(TILE_PIECES, PIECES)
    first = stretch.to(tl.int64) * STRETCH
    in_window = (piece * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    within = window * WINDOW + in_window
    exists = (in_window < WINDOW) & (within < CHUNK)
    total = tl.zeros([TILE_PIECES, WIDTH], target.dtype.element_ty)
    scale = tl.full([], scale, total.dtype)
    code = tl.load(codes + first * code_stride, first < count, other=-1)
    first_slot = code >> 1
    for step in range(STRETCH):
        at = first + step
        next_code = tl.load(codes + (at + 1) * code_stride, (at + 1 < count) & (step + 1 < STRETCH), other=-1)
        if carried_in is None:
            origin = tl.load(origins + at, at < count, other=0)
            entry = origin // CHUNKS
            source = tl.load(sources + entry, code >= 0, other=-1)
            columns = ((origin - entry * CHUNKS).to(tl.int32) * CHUNK)[:, None] + within
            in_vector = exists & (columns < DIM)
            values = load_shares(
                grad, winners, factors, positions, UNIT, entry, source, columns, in_vector, total.dtype
            )
            total += with_sign(tl.where(in_vector, values, 0) * scale, code[:, None], SIGNED)
        else:
            total += tl.load(
                carried_in + (at * WINDOW)[:, None] + in_window, (code >= 0)[:, None] & exists, other=0
            )

        ends = (code >= 0) & (code >> 1 != next_code >> 1)
        carries = (code >> 1 == first_slot) & (count > STRETCH)
        carried_rows = carried_out + (stretch.to(tl.int64) * WINDOW)[:, None] + in_window
        tl.store(carried_rows, total, (ends & carries)[:, None] & exists)
        # Atomic only so that the thread need not wait for a read.
        addresses = target + (((code >> 1) * ALIGN)[:, None] + within)
        tl.atomic_add(addresses, total, (ends & ~carries)[:, None] & exists, sem="relaxed")
        total = tl.where(ends[:, None], 0, total)
        code = next_code


def sort_chunks(
    entries: Entries, numel: int, bags: Bags, lookup: Lookup, width: int | None = None
) -> tuple[Tensor, Tensor]:
    """Every chunk's code, ascending and -1 if it counts in no row, and its `entry * chunks + chunk index`.

    With a width, each row of a chunk is a chunk.
    """
    entry_count = min(len(entries.keys), bags.ids.numel())
    coding = row_coding(lookup, numel, width)
    codes = unfilled(entries.keys, (entry_count * coding["VECTOR_ROWS"],), dtype=code_dtype(numel))
    launch(
        codes_kernel,
        ceil_div(len(codes), _CODES_PER_PROGRAM),
        codes,
        entries.keys,
        entries.sources,
        bags.constants,
        entry_count,
        **coding,
        PER_PROGRAM=_CODES_PER_PROGRAM,
    )
    results = tuple(unfilled(codes, codes.shape, dtype=dtype) for dtype in (codes.dtype, torch.int64))
    return torch.sort(codes, stable=True, out=results)


def add_in_order(target: Tensor, entries: Entries, codes: Tensor, origins: Tensor, lookup: Lookup) -> None:
    # Chunks of neighbouring slots overlap if align < chunk. Windows of `align` columns never do.
    run = min(lookup.chunk, lookup.dim)
    window = min(run, lookup.align)
    pieces = cut_into_pieces(lookup._replace(dim=window))
    tile_pieces = pieces.per_warp(target.element_size()) * WARPS
    for window_index in range(ceil_div(run, window)):
        carried_in = None
        count = len(codes)
        code_stride = 1
        while count:
            stretch = _LONG_STRETCH if count > _FILLS_THE_GPU else _SHORT_STRETCH
            stretches = ceil_div(count, stretch)
            carried_out = unfilled(target, (stretches, window), dtype=target.dtype)
            launch(
                sum_runs_kernel,
                ceil_div(stretches * pieces.per_vector, tile_pieces),
                target,
                carried_out,
                carried_in,
                codes,
                origins,
                entries.grad,
                entries.winners,
                entries.sources,
                entries.factors,
                entries.positions,
                count,
                code_stride,
                window_index,
                lookup.scale,
                UNIT=entries.unit,
                DIM=lookup.dim,
                CHUNK=lookup.chunk,
                ALIGN=lookup.align,
                SIGNED=lookup.signed,
                WINDOW=window,
                WIDTH=pieces.width,
                PIECES=pieces.per_vector,
                STRETCH=stretch,
                TILE_PIECES=tile_pieces,
            )
            carried_in = carried_out
            count = stretches if stretches > 1 else 0
            code_stride *= stretch
