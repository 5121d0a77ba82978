"""Divides a budget among tables and rows, so that a byte lowers the error as much wherever it goes.

Every choice minimises `error + price * bytes`, and a search finds the price at which the budget is spent:

1. The theory of Gaussian vectors guesses each row's bits, which suggests a few shapes of codes for its table.
2. Shapes are tried on a sample of the rows, and then the best one's neighbours. Each has its best four counts
   of stages.
3. All rows are coded, and each takes the count that suits it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hashweave.quantization.residual import ResidualQuantizer, Shape, rows_at_once
from hashweave.quantization.sensitivity import Sensitivity
from hashweave.schemes.codes import MAX_CODES, Codes
from hashweave.schemes.packed_codes import TIERS, packed_bytes

_SMALLEST = Shape(stages=1, chunks=1, bits=1)
_TRIED_BITS = (8, 6, 4, 2, 1)
_TRIED_STAGES = (4, 8, 16)
# More stages are for wider chunks, which gain nothing once they are still so many.
_MAX_CHUNKS_FOR_MORE_STAGES = 8
_MAX_STAGES = 16  # the backward holds a copy of the gradient for each
_MAX_CHUNKS = MAX_CODES // _MAX_STAGES
# The codebooks' share of a table's bytes: at first, and where wider or narrower codes are tried.
_FIRST_SHARE = 0.15
_MAX_SHARE_TO_WIDEN = 0.2
_MIN_SHARE_TO_NARROW = 0.12
_GROWTH = 1.7  # of the bits, where rows take all stages that there are
_ROUNDS = 4
_MAX_SHARE_LEFT = 0.05
_SAMPLE = 4096  # rows
_ROWS_FOR_A_CENTROID = 96
_TOP_QUANTILE = 0.8
_ABSENT_WEIGHT = 1e-3


class Coded(NamedTuple):
    scheme: Codes
    codebooks: Tensor  # as `scheme.codebooks` is shaped


def lowest_price(size_at: Callable[[float], float], budget: float, halvings: int = 14) -> float:
    """Return about the lowest price at which the size is within the budget. Errors must sum to about 1."""
    low = -160.0
    high = 40.0
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (low, middle) if size_at(2**middle) <= budget else (middle, high)
    return 2**high


def smallest_size(table: Tensor) -> int:
    """Return the bytes of a table with one bit for each row."""
    codebooks = _SMALLEST.codebook_numel(table.shape[1]) * table.itemsize
    return codebooks + packed_bytes(len(table), len(table), has_tiers=False)


def _sample_size(shape: Shape) -> int:
    return max(_SAMPLE, _ROWS_FOR_A_CENTROID * 2**shape.bits)


class _Choice(NamedTuple):
    cost: float
    size: int
    shape: Shape
    levels: tuple[int, ...]  # the counts of stages that rows can have
    error: float


class Sample(NamedTuple):
    rows: Tensor
    counts: Tensor  # how many of the table's rows each stands for


def draw_sample(errors: Tensor, size: int, generator: torch.Generator) -> Sample:
    """Draw about so many rows: half evenly, and half by their errors."""
    total = errors.sum(dtype=torch.float64)
    shares = (errors / total if total > 0 else errors).add(1 / len(errors)) / 2
    chances = (size * shares).clamp(max=1) if len(shares) > size else torch.ones_like(shares)
    draws = torch.empty_like(chances, device="cpu").uniform_(generator=generator)
    rows = (draws.to(chances.device) < chances).nonzero()[:, 0]
    return Sample(rows, 1 / chances[rows])


class _Table:
    """A table less its mean, and what an error in it costs."""

    def __init__(self, values: Tensor, sensitivity: Sensitivity, generator: torch.Generator) -> None:
        self.values = values
        self.weights, self.metric = sensitivity
        self.dim = values.shape[1]
        self._max_bits = 6 * self.dim * values.itemsize  # of a row
        self._generator = generator
        size = rows_at_once(self.dim)
        self.blocks = [slice(start, start + size) for start in range(0, len(values), size)]
        # It is all that a row without codes gets, so the rows that matter most must not pull it to them.
        shares = self.weights.clamp(max=self.weights.median()).double()
        shares /= shares.sum()
        mean = torch.stack([shares[block] @ values[block].double() for block in self.blocks]).sum(0)
        self.mean = mean.to(values.dtype)
        factor = torch.linalg.cholesky(self.metric).float()
        squares = [(self.centred(block) @ factor).square().sum(1) for block in self.blocks]
        self.errors = self.weights * torch.cat(squares)  # of rows that get no codes
        self.sample = self.draw(_SAMPLE)
        whitened = self.centred(self.sample.rows) @ factor
        whitened = whitened * (self.weights[self.sample.rows] * self.sample.counts).sqrt()[:, None]
        spectrum = torch.linalg.eigvalsh(whitened.T.double() @ whitened.double()).clamp(min=1e-300)
        # The logarithms of the directions' shares of an error, falling, and their running sums.
        self._log_shares = (spectrum / spectrum.sum()).log2().flip(0)
        self._sums = torch.nn.functional.pad(self._log_shares.cumsum(0), (1, 0))

    def centred(self, rows: slice | Tensor) -> Tensor:
        return self.values[rows].float() - self.mean.float()

    def draw(self, size: int) -> Sample:
        return draw_sample(self.errors, size, self._generator)

    def ideal_bits(self, rows: Tensor, price: float) -> Tensor:
        """Return the rows' bits by reverse water-filling: no direction keeps more error than `price`."""
        levels = self.errors[rows].double().log2() - math.log2(price)
        directions = torch.searchsorted(-self._log_shares, levels)
        bits = (self._sums[directions] + directions * levels.clamp(min=-1e3)) / 2
        return bits.clamp(max=self._max_bits).float()

    def ideal_size(self, price: float) -> float:
        return float(self.ideal_bits(self.sample.rows, price) @ self.sample.counts) / 8

    def _shape_for(self, top_bits: float, stages: int, bits: int) -> Shape:
        """Return the shape whose rows can have `top_bits`, in about so many stages."""
        divisors = (count for count in range(1, min(self.dim, _MAX_CHUNKS) + 1) if self.dim % count == 0)
        chunks = min(divisors, key=lambda count: abs(math.log(count * bits * stages / top_bits)))
        return Shape(min(math.ceil(top_bits / (chunks * bits)), _MAX_STAGES), chunks, bits)

    def _shapes_for(self, top_bits: float, bits: int) -> list[Shape]:
        few, *others = (self._shape_for(top_bits, stages, bits) for stages in _TRIED_STAGES)
        return [few, *(shape for shape in others if shape.chunks <= _MAX_CHUNKS_FOR_MORE_STAGES)]

    def codebook_bytes(self, shape: Shape) -> int:
        return shape.codebook_numel(self.dim) * self.values.itemsize

    def first_shapes(self, price: float) -> list[Shape]:
        """Return shapes that reach the ideal bits of the rows that matter most."""
        rows, counts = self.sample
        bits, order = self.ideal_bits(rows, price).sort()
        errors = (self.errors[rows] * counts)[order].cumsum(0)
        top_bits = max(float(bits[errors >= _TOP_QUANTILE * errors[-1]][0]), 2)
        limit = _FIRST_SHARE * self.ideal_size(price)
        for width in _TRIED_BITS:
            shapes = self._shapes_for(top_bits, width)
            if width <= top_bits and self.codebook_bytes(shapes[0]) <= limit:
                break
        return shapes

    def next_shapes(self, choice: _Choice) -> list[Shape]:
        """Return the shapes that may do better than the best so far."""
        shape = choice.shape
        stages = max(choice.levels[-1], 1)
        top_bits = stages * shape.stage_bits
        share = self.codebook_bytes(shape._replace(stages=stages)) / choice.size
        place = _TRIED_BITS.index(shape.bits)
        shapes = []
        if stages == shape.stages and top_bits < self._max_bits:
            shapes += self._shapes_for(min(_GROWTH * top_bits, self._max_bits), shape.bits)
        if stages < TIERS - 1:
            shapes.append(self._shape_for(top_bits, _TRIED_STAGES[0], shape.bits))
        widths = _TRIED_BITS[:place][-1:] if share < _MAX_SHARE_TO_WIDEN else ()
        widths += _TRIED_BITS[place + 1 :][:1] if share > _MIN_SHARE_TO_NARROW else ()
        for width in widths:
            shapes += self._shapes_for(top_bits, width)
        return shapes

    def fitted(self, shape: Shape, sample: Sample, price: float) -> ResidualQuantizer:
        """Fit each stage mostly to the rows that are likely to have it."""
        stages = self.ideal_bits(sample.rows, price) / shape.stage_bits
        has_stage = stages > torch.arange(shape.stages, device=stages.device)[:, None]
        weights = self.weights[sample.rows] * sample.counts * (has_stage.float() + _ABSENT_WEIGHT)
        quantizer = ResidualQuantizer(shape, self.metric, self.values.dtype)
        quantizer.fit(self.centred(sample.rows), weights, self._generator)
        return quantizer

    def size(self, shape: Shape, levels: Sequence[int], stages: float) -> int:
        """Return the bytes for so many stages in all, of which each row has one of these counts."""
        kept = shape._replace(stages=max(levels[-1], 1))
        code_bits = math.ceil(stages * shape.stage_bits)
        codes = packed_bytes(len(self.values), code_bits, has_tiers=len(levels) > 1)
        return codes + self.codebook_bytes(kept)


def _ladders(stages: int) -> list[tuple[int, ...]]:
    """Return each set of counts of stages that the rows of one table can have."""
    return [
        tuple(range(first, stages + 1, step)[:tiers])
        for first in range(stages + 1)
        for step in range(1, max(stages - first, 1) + 1)
        for tiers in (1, 2, 3, TIERS)
        if (tiers == 1 and step == 1) or (tiers > 1 and first + (tiers - 1) * step <= stages)
    ]


class _Trial:
    """A shape's errors on a sample, from which its cost at any price follows."""

    def __init__(self, table: _Table, shape: Shape, price: float) -> None:
        self.table = table
        self.shape = shape
        rows, counts = table.sample
        self._counts = counts * (len(table.values) / counts.sum())
        quantizer = table.fitted(shape, table.draw(_sample_size(shape) // 4), price)
        errors = quantizer.encode(table.centred(rows))[1]
        self._errors = (errors * table.weights[rows, None]).T.contiguous()
        self._ladders = _ladders(shape.stages)
        padded = [[*levels, *levels[-1:] * (TIERS - len(levels))] for levels in self._ladders]
        self._levels = torch.tensor(padded, device=rows.device)
        sizes = [table.size(shape, levels, 0) for levels in self._ladders]
        self._fixed_sizes = torch.tensor(sizes, dtype=torch.float64, device=rows.device)

    def best(self, price: float) -> _Choice:
        stages = torch.arange(len(self._errors), device=self._errors.device)
        costs = self._errors + price * self.shape.stage_bits / 8 * stages[:, None].float()
        totals = (costs[self._levels].amin(1) @ self._counts).double() + price * self._fixed_sizes
        index = int(totals.argmin())
        levels = self._levels[index]
        chosen = levels[costs[levels].argmin(0)]
        ladder = self._ladders[index]
        used = ladder[0] * len(self.table.values) + float((chosen - ladder[0]).float() @ self._counts)
        error = self._errors.gather(0, chosen[None])[0] @ self._counts
        size = self.table.size(self.shape, ladder, used)
        return _Choice(float(totals[index]), size, self.shape, ladder, float(error))

    def best_within(self, size: int) -> _Choice | None:
        choice = self.best(lowest_price(lambda price: self.best(price).size, size))
        return choice if choice.size <= size else None


class _Encoded:
    """A table's codes for all stages, before each row's count is chosen."""

    def __init__(self, table: _Table, shape: Shape, levels: tuple[int, ...], price: float) -> None:
        self._table = table
        self._shape = shape._replace(stages=max(levels[-1], 1))
        self._levels = levels
        sample = table.draw(_sample_size(shape))
        self._quantizer = table.fitted(self._shape, sample, price)
        self._codes = torch.empty(len(table.values), *self._shape[:2], dtype=torch.uint8, device="cpu")
        self._errors = table.weights.new_empty(len(table.values), len(levels))
        for block in table.blocks:
            codes, errors = self._quantizer.encode(table.centred(block))
            self._codes[block] = codes
            self._errors[block] = errors[:, list(levels)] * table.weights[block, None]

    def _stages(self, price: float) -> Tensor:
        levels = torch.tensor(self._levels, device=self._errors.device, dtype=torch.uint8)
        prices = price * self._shape.stage_bits / 8 * (levels - levels[0]).float()
        return torch.cat([levels[(self._errors[block] + prices).argmin(1)] for block in self._table.blocks])

    def size(self, price: float) -> int:
        return self._table.size(self._shape, self._levels, int(self._stages(price).sum()))

    def finish(self, price: float) -> Coded:
        """The first stage adds the mean, whether or not a row has it."""
        codebooks = torch.nn.functional.pad(self._quantizer.codebooks, (0, 0, 0, 1))
        codebooks[0] += self._table.mean.view(self._shape.chunks, 1, -1)
        scheme = Codes(self._codes, self._shape.bits, stages=self._stages(price))
        return Coded(scheme, codebooks.to(self._table.values.dtype))


def _search(tables: list[_Table], budget: int, ideal: float) -> list[_Choice]:
    trials: list[dict[Shape, _Trial]] = [{} for _ in tables]

    def best_at(price: float) -> list[_Choice]:
        return [min(trial.best(price) for trial in tried.values()) for tried in trials]

    wanted = [[_SMALLEST, *table.first_shapes(ideal)] for table in tables]
    for _ in range(_ROUNDS):
        new = [set(shapes) - tried.keys() for shapes, tried in zip(wanted, trials, strict=True)]
        if not any(new):
            break
        for table, shapes, tried in zip(tables, new, trials, strict=True):
            tried |= {shape: _Trial(table, shape, ideal) for shape in sorted(shapes)}
        chosen = best_at(lowest_price(lambda price: sum(best.size for best in best_at(price)), budget))
        for index, tried in enumerate(trials):
            # Where a lower price would bring a shape that is too large, much of the budget can be left.
            left = budget - sum(best.size for best in chosen)
            if left > _MAX_SHARE_LEFT * budget:
                fitting = (trial.best_within(chosen[index].size + left) for trial in tried.values())
                chosen[index] = min([chosen[index], *filter(None, fitting)], key=lambda choice: choice.error)
        wanted = [table.next_shapes(best) for table, best in zip(tables, chosen, strict=True)]
    return chosen


def code_tables(
    values: Sequence[Tensor], sensitivities: Sequence[Sensitivity], budget: int, generator: torch.Generator
) -> list[Coded]:
    """Code the tables in `budget` bytes, which must be at least the sum of their smallest sizes."""
    tables = [_Table(*pair, generator) for pair in zip(values, sensitivities, strict=True)]
    ideal = lowest_price(lambda price: sum(table.ideal_size(price) for table in tables), budget)
    chosen = zip(tables, _search(tables, budget, ideal), strict=True)
    encoded = [_Encoded(table, best.shape, best.levels, ideal) for table, best in chosen]
    price = lowest_price(lambda price: sum(table.size(price) for table in encoded), budget, halvings=26)
    return [table.finish(price) for table in encoded]
