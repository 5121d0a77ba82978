"""Codes for tables of any ids, within a budget. An id without codes reads its table's default vector.

Every choice minimises `error + price * bytes`: which ids to keep, and the bits of each table's codes and
fingerprints. All tables share a count of stages, so there is a plan for each count.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hashweave.quantization.allocation import Sample, draw_sample, lowest_price
from hashweave.quantization.residual import ResidualQuantizer, Shape, rows_at_once
from hashweave.schemes import Codes, static_function

_BITS = (1, 2, 3, 4, 6, 8)
_STAGES = (1, 2, 4)
_FINGERPRINT_BITS = (2, 3, 4, 5, 6, 8, 10, 12)
_TRIAL_ROWS = 1024
_FITTED_ROWS = 16384
_DROPPED_WEIGHT = 1e-3


class IdRows(NamedTuple):
    ids: Tensor
    vectors: Tensor
    default: Tensor
    frequencies: Tensor
    unknown: float  # the frequency of all other ids
    metric: Tensor  # one read's error e costs e @ metric @ e


class KeptIds(NamedTuple):
    ids: Tensor
    codes: Tensor
    frequencies: Tensor


class Widths(NamedTuple):
    """Of one table's codes and fingerprints."""

    bits: int
    fingerprint_bits: int

    def cell_bits(self, stages: int) -> int:
        return stages * self.bits + self.fingerprint_bits


class Plan(NamedTuple):
    stages: int
    widths: tuple[Widths, ...]  # for each table
    price: float


class _Choice(NamedTuple):
    error: float
    size: float
    widths: Widths


def smallest_table(dim: int, weight_bytes: float) -> int:
    """Return the bytes of a table in which no id has codes."""
    cell_bits = Widths(min(_BITS), min(_FINGERPRINT_BITS)).cell_bits(1)
    return math.ceil((2 ** min(_BITS) + 1) * dim * weight_bytes) + static_function.estimated_bytes(
        0, cell_bits
    )


class _Table:
    def __init__(self, rows: IdRows, generator: torch.Generator) -> None:
        if not len(rows.ids):  # k-means needs a point
            rows = rows._replace(
                ids=rows.ids.new_zeros(1),
                vectors=rows.default[None],
                frequencies=rows.default.new_full((1,), 1e-30),
            )
        self.rows = rows
        self.generator = generator
        size = rows_at_once(len(rows.default))
        self.blocks = [slice(start, start + size) for start in range(0, len(rows.ids), size)]
        self.errors = rows.frequencies * torch.cat([self.cost(self.centred(block)) for block in self.blocks])

    def centred(self, places: slice | Tensor) -> Tensor:
        return self.rows.vectors[places] - self.rows.default

    def cost(self, errors: Tensor) -> Tensor:
        return (errors @ self.rows.metric * errors).sum(-1).clamp(min=0)

    def fitted(self, shape: Shape, sample: Sample, shares: Tensor | float = 1.0) -> ResidualQuantizer:
        weights = self.rows.frequencies[sample.rows] * sample.counts * shares
        quantizer = ResidualQuantizer(shape, self.rows.metric, torch.float32)
        quantizer.fit(self.centred(sample.rows), weights.expand(shape.stages, -1), self.generator)
        return quantizer

    def noise(self, quantizer: ResidualQuantizer) -> Tensor:
        """Return what random codes cost, for each count of stages from 1."""
        return self.cost(quantizer.codebooks[:, 0]).mean(1).cumsum(0)

    def gains(
        self, quantizer: ResidualQuantizer, places: slice | Tensor, fingerprint_bits: int
    ) -> tuple[Tensor, Tensor]:
        """Return the ids' codes, and by how much those lower the error."""
        codes, errors = quantizer.encode(self.centred(places))
        dropped = errors[:, 0] + self.noise(quantizer)[-1] / 2**fingerprint_bits
        return codes, self.rows.frequencies[places] * (dropped - errors[:, -1])


class _Trials:
    """A table's errors on a sample, for each width of codes."""

    def __init__(self, table: _Table, weight_bytes: float) -> None:
        rows = table.rows
        sample = draw_sample(table.errors, _TRIAL_ROWS, table.generator)
        training = draw_sample(table.errors, 4 * _TRIAL_ROWS, table.generator)
        self._bits = [bits for bits in _BITS if 2**bits < 3 * len(rows.ids)]
        quantizers = [table.fitted(Shape(max(_STAGES), 1, bits), training) for bits in self._bits]
        errors = torch.stack([each.encode(table.centred(sample.rows))[1].T for each in quantizers], 1)
        self._frequencies = rows.frequencies[sample.rows].cpu()
        self._errors = errors.cpu() * self._frequencies  # [stages + 1, bits, rows]
        self._noise = torch.stack([table.noise(each) for each in quantizers], 1).cpu()
        self._counts = sample.counts.cpu()
        self._unknown = rows.unknown
        self._widths = [Widths(bits, fingerprint) for bits in self._bits for fingerprint in _FINGERPRINT_BITS]
        self._row_bytes = len(rows.default) * weight_bytes

    def choices(self, stages: int, price: float) -> list[_Choice]:
        """Return one for each pair of widths."""
        bits = torch.tensor(self._bits)[:, None]
        fingerprint_bits = torch.tensor(_FINGERPRINT_BITS)
        cell_bytes = (stages * bits + fingerprint_bits) * static_function.CELLS_FOR_A_KEY / 8
        noise = self._noise[stages - 1, :, None] / 2**fingerprint_bits
        coded = self._errors[stages, :, None]
        dropped = self._errors[0, :, None] + noise[..., None] * self._frequencies
        is_kept = dropped - coded > price * cell_bytes[..., None]
        errors = torch.where(is_kept, coded, dropped) @ self._counts + noise * self._unknown
        sizes = is_kept.float() @ self._counts * cell_bytes + stages * (2**bits + 1) * self._row_bytes
        return [
            _Choice(error, size + static_function.estimated_bytes(0, widths.cell_bits(stages)), widths)
            for error, size, widths in zip(
                errors.flatten().tolist(), sizes.flatten().tolist(), self._widths, strict=True
            )
        ]

    def best(self, stages: int, price: float) -> _Choice:
        return min(self.choices(stages, price), key=lambda choice: choice.error + price * choice.size)


class _Encoded:
    """A table's codebooks, and the codes of all its ids."""

    def __init__(self, table: _Table, stages: int, widths: Widths, price: float) -> None:
        shape = Shape(stages, 1, widths.bits)
        self._rows = table.rows
        self._cell_bits = widths.cell_bits(stages)
        cell_bytes = self._cell_bits * static_function.CELLS_FOR_A_KEY / 8
        sample = draw_sample(table.errors, _FITTED_ROWS, table.generator)
        quantizer = table.fitted(shape, sample)
        is_kept = table.gains(quantizer, sample.rows, widths.fingerprint_bits)[1] > price * cell_bytes
        if not is_kept.all():  # the others need no centroids
            quantizer = table.fitted(shape, sample, is_kept + _DROPPED_WEIGHT)
        parts = [table.gains(quantizer, block, widths.fingerprint_bits) for block in table.blocks]
        self._codes = torch.cat([codes for codes, _ in parts])
        self._worth = torch.cat([gains for _, gains in parts]) / cell_bytes
        self.codebooks = torch.nn.functional.pad(quantizer.codebooks, (0, 0, 0, 1))
        self.codebooks[0] += table.rows.default

    def size(self, price: float) -> int:
        return static_function.estimated_bytes(int((self._worth > price).sum()), self._cell_bits)

    def kept(self, price: float) -> KeptIds:
        is_kept = self._worth > price
        return KeptIds(self._rows.ids[is_kept], self._codes[is_kept], self._rows.frequencies[is_kept])


class IdQuantizer:
    """A codebook's weight takes `weight_bytes`, and all tables together `budget`."""

    def __init__(self, tables: Mapping[str, IdRows], budget: int, weight_bytes: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._tables = {name: _Table(rows, generator) for name, rows in tables.items()}
        self._budget = budget
        self._weight_bytes = weight_bytes
        self._seed = seed

    def _plan(self, trials: list[_Trials], stages: int) -> Plan | None:
        price = lowest_price(
            lambda price: sum(table.best(stages, price).size for table in trials), self._budget
        )
        chosen = [table.best(stages, price) for table in trials]
        spare = self._budget - sum(choice.size for choice in chosen)
        if spare < 0:
            return None
        # A large table's widths change in leaps, which can leave much over. Those that gain most take it.
        choices = [table.choices(stages, price) for table in trials]
        for _ in trials:
            change, index, choice = min(
                (choice.error - old.error, index, choice)
                for index, old in enumerate(chosen)
                for choice in choices[index]
                if choice.size - old.size <= spare
            )
            if change >= 0:
                break
            spare = max(spare - (choice.size - chosen[index].size), 0)
            chosen[index] = choice
        return Plan(stages, tuple(choice.widths for choice in chosen), price)

    def plans(self) -> list[Plan]:
        """Return one for each count of stages that fits."""
        trials = [_Trials(table, self._weight_bytes) for table in self._tables.values()]
        return [plan for plan in (self._plan(trials, stages) for stages in _STAGES) if plan is not None]

    def encode(self, plan: Plan) -> tuple[Codes, Tensor, list[KeptIds]]:
        """Return the scheme, its memory's weights, and each table's ids that have codes."""
        widths = {name: Widths(*each) for name, each in zip(self._tables, plan.widths, strict=True)}
        encoded = [_Encoded(self._tables[name], plan.stages, widths[name], plan.price) for name in widths]
        weights = torch.cat([table.codebooks.flatten() for table in encoded])
        room = self._budget - self._weight_bytes * len(weights)
        excess = 0.0
        while True:  # a static function's size is known only once it is built
            price = lowest_price(lambda price: sum(table.size(price) for table in encoded), room - excess, 22)
            kept = [table.kept(price) for table in encoded]
            scheme = Codes.for_ids(
                {name: (each.ids, each.codes) for name, each in zip(widths, kept, strict=True)},
                {name: each.bits for name, each in widths.items()},
                fingerprint_bits={name: each.fingerprint_bits for name, each in widths.items()},
                seed=self._seed,
            )
            if scheme.nbytes <= room:
                return scheme, weights, kept
            excess = 2 * excess + scheme.nbytes - room
