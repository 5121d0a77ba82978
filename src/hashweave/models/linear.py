"""A sparse linear model: a weight for each key or id, and class."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashweave._compat import is_traced
from hashweave.backends.int8 import MIN_EXPONENT, powers_of_two
from hashweave.backends.reference.addresses import robe_key
from hashweave.backends.reference.entries import bag_of_each, sums_by_row
from hashweave.config import ModelConfig
from hashweave.data.batch import Bags
from hashweave.data.prefetch import prefetch_map
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import GatheredRows
from hashweave.data.splits import DatasetStats
from hashweave.data.values.ids import BLANK_ID
from hashweave.errors import InputError, setting
from hashweave.models.base import Model, SeededInit, check_capacity, logger, places_among
from hashweave.models.numbers import NumberTransform, fit_transforms
from hashweave.models.precision import to_int8
from hashweave.nn import IndexLinear
from hashweave.nn.frozen import FrozenIndexLinear
from hashweave.schemes.counting import estimate_distinct
from hashweave.schemes.hashing import UNNAMED_TABLE, mix_all, table_salts

_MAX_SLOTS = 2**31 - 1
_SLOTS_PER_KEY = 32  # more than this spares few collisions
_SPARE_KEYS = 100
_MAX_CLEARED_SHARE = 0.01  # of the slots, and so of the old ids, which lose their weights to a new column
_BYTES_PER_CENTRE = 12
_ROWS_FOR_CENTRES = 5000
_LARGEST_VALUE = 32.0  # in a key's own usual values, so that one outlier cannot swamp a row
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class LinearArchitecture:
    slots: int
    hashes: bool  # libsvm keys past the slots, which otherwise count for nothing
    takes_logs: bool  # of libsvm's values
    seed: int
    centred: int  # libsvm keys that nearly every row has, far from 0
    network: str = "linear"
    first_hashed: int = 0  # in a hashing model that has grown, libsvm's low keys own the slots before this
    keys: int | None = None  # about how many have been hashed, if that is known


def _bytes_per_slot(schema: Schema, outputs: int) -> int:
    return 4 * outputs + schema.sparse


def _tables(schema: Schema) -> dict[str, str]:
    """An item means another thing in a sequence than as the candidate, so here the two share no table."""
    return schema.id_tables | schema.sequence_items


def _count_distinct(source: GatheredRows) -> int:
    def hashes(rows: Rows) -> np.ndarray:
        columns = [ids.view(np.uint64) + np.uint64(index) for index, ids in enumerate(rows.id_columns())]
        return np.concatenate([np.empty(0, np.uint64), *map(mix_all, columns)])

    return estimate_distinct(prefetch_map(functools.partial(hashes, rows) for rows in source.in_order()))


def _key_range(source: GatheredRows) -> tuple[int, bool]:
    """Return libsvm's highest key, and whether its values are counts."""
    highest = ones = 0
    are_whole = True
    for rows in source.in_order():
        values = rows.entries["value"]
        highest = max(highest, int(rows.entries["key"].view(np.uint64).max(initial=0)))
        are_whole = are_whole and bool(((values > 0) & (values == np.floor(values))).all())
        ones += int(np.count_nonzero(values == 1))
    return highest, are_whole and bool(ones >= 0.3 * source.entry_count)


def _centres(source: GatheredRows, takes_logs: bool, max_count: int) -> dict[int, float]:
    """Find keys to centre. One such as a year would act as a second bias, and hardly be learned."""
    rows = Rows.sampled(source.in_order(), _ROWS_FOR_CENTRES / source.count)
    entries = rows.entries[np.argsort(rows.entries["key"], kind="stable")]
    values = np.log1p(entries["value"]) if takes_logs else entries["value"].astype(np.float64)
    keys, starts, counts = np.unique(entries["key"], return_index=True, return_counts=True)
    centres = {}
    for index in np.flatnonzero(counts >= 0.99 * len(rows))[:max_count]:
        sample = values[starts[index] : starts[index] + counts[index]]
        sample = sample.clip(*np.quantile(sample, [0.01, 0.99]))
        if sample.min() < sample.max() and abs(sample.mean()) > sample.std():
            centres[int(keys[index])] = float(sample.mean())
    return centres


def _with_slots(
    old: LinearArchitecture, highest: int, budget: int, stats: DatasetStats, outputs: int
) -> LinearArchitecture:
    """Give each key up to `highest` a slot if the budget allows, and else add slots to hash the keys into."""
    size = _bytes_per_slot(stats.schema, outputs)
    capacity = min((budget - old.centred * _BYTES_PER_CENTRE) // size, _MAX_SLOTS)
    if not capacity:
        raise InputError(f"a budget of {budget} bytes is too small: one key takes {size}")
    if stats.schema.sparse and highest < capacity:
        logger.info(f"keys 0 to {highest:,} have weights of their own")
        return replace(old, slots=highest + 1)
    distinct = _count_distinct(stats.all_rows)
    slots = min(capacity, old.slots + _SLOTS_PER_KEY * (distinct + _SPARE_KEYS))
    if stats.schema.sparse:
        logger.info(f"keys reach {highest:,}, past the budget. Those from {slots:,} on share the slots")
    else:
        logger.info(f"about {distinct:,} ids are hashed into {slots:,} slots")
    return replace(old, slots=slots, hashes=True, keys=distinct)


def _places(rising: Tensor, keys: Tensor) -> Tensor:
    """Return where each key stands among the rising ones, if it does."""
    last = len(rising) - 1
    if not is_traced():
        return torch.searchsorted(rising, keys).clamp(max=last)
    places = torch.zeros_like(keys)  # ONNX has no search
    for bit in reversed(range(last.bit_length())):
        probes = (places + 2**bit).clamp(max=last)
        places = torch.where(rising[probes] <= keys, probes, places)
    return places


class LinearModel(Model):
    architecture: LinearArchitecture
    architecture_class = LinearArchitecture
    min_batch_size = 32
    overfits_quickly = False
    salts: Tensor
    exponents: Tensor  # libsvm's values are divided by 2 to the power of their slot's
    centred_keys: Tensor  # in rising order
    centres: Tensor

    def __init__(self, schema: Schema, architecture: LinearArchitecture, outputs: int = 1) -> None:
        super().__init__(schema, architecture, outputs)
        count = len(schema.number_inputs)
        tables = tuple(_tables(schema).values()) or UNNAMED_TABLE
        self.numbers = NumberTransform(count)
        self.plain_numbers = NumberTransform(count, takes_logs=False)
        with SeededInit(architecture.seed):
            self.keys: Any = IndexLinear(architecture.slots, outputs)
        self.number_weights = torch.nn.Parameter(torch.zeros(3 * count, outputs))
        for parameter in self.keys.parameters():
            torch.nn.init.zeros_(parameter)
        self.register_buffer("salts", table_salts(architecture.seed, tables))
        self.register_buffer("exponents", torch.zeros(architecture.slots * schema.sparse, dtype=torch.int8))
        self.register_buffer("centred_keys", torch.zeros(architecture.centred, dtype=torch.int64))
        self.register_buffer("centres", torch.zeros(architecture.centred))

    @classmethod
    def check(cls, config: ModelConfig, schema: Schema) -> None:
        for name in config.sizes():
            model = setting("model", "linear") + " on sparse rows" * schema.sparse
            raise InputError(f"{setting(name)} does not apply to {model}, which has no vectors and no layers")

    @classmethod
    def build(cls, config: ModelConfig, stats: DatasetStats, outputs: int, seed: int) -> "LinearModel":
        """The held-out rows' keys get slots too, which count for nothing until those are learned."""
        is_sparse = stats.schema.sparse
        highest, are_counts = _key_range(stats.all_rows) if is_sparse else (0, False)
        if are_counts:
            logger.info("the values are counts, so the model takes their logarithms")
        max_centres = config.budget // (2 * _BYTES_PER_CENTRE)
        centres = _centres(stats.training, are_counts, max_centres) if is_sparse else {}
        empty = LinearArchitecture(0, hashes=False, takes_logs=are_counts, seed=seed, centred=len(centres))
        architecture = _with_slots(empty, highest, config.budget, stats, outputs)
        check_capacity(architecture.slots * outputs, stats.device)
        model = cls(stats.schema, architecture, outputs)
        model.centred_keys = torch.tensor(list(centres), dtype=torch.int64)
        model.centres = torch.tensor(list(centres.values()), dtype=torch.float32)
        model._scale_untrained_keys(stats.all_rows)
        fit_transforms(stats, model.numbers, model.plain_numbers)
        return model

    @classmethod
    def training_defaults(
        cls, name: str, schema: Schema, entries: float, batch_size: int, steps: int
    ) -> dict[str, Any]:
        # Each key's values are near 1, so a step moves a logit the more, the more keys a row has.
        keys = max(1, entries if schema.sparse else len(set(_tables(schema).values())))
        rates = {"learning_rate": 0.1, "embedding_learning_rate": 0.5 / math.sqrt(keys)}
        return rates | {"optimizer": "adagrad", "l2": 0.0, "initial_accumulator": 0.1 * keys / batch_size**2}

    def _scale_untrained_keys(self, source: GatheredRows) -> None:
        """Divide libsvm's values by each key's geometric mean, which an outlier hardly moves."""
        if not self.schema.sparse:
            return
        sums, counts = torch.zeros(2, self.architecture.slots, dtype=torch.float64)
        for rows in source.in_order():
            bags = rows.inputs(_CPU).bags
            assert bags is not None and bags.values is not None
            slots, values = self._unscaled_pairs(bags.keys, bags.values)
            sums.index_add_(0, slots, values.double().abs().log2().nan_to_num(neginf=0))
            counts.index_add_(0, slots, (values != 0).double())
        exponents = sums.div_(counts).nan_to_num_(0).round_().clamp_(MIN_EXPONENT, 127).to(torch.int8)
        self.exponents = torch.where(self.keys.weight.any(1), self.exponents, exponents)

    def _count_new_keys(self, source: GatheredRows) -> int:
        """Estimate them from the share of the untrained slots that the rows read."""
        is_read = torch.zeros(self.architecture.slots, dtype=torch.bool)
        for rows in source.in_order():
            is_read[self.entries(*rows.inputs(_CPU)[1:])[0]] = True
        first = self.architecture.first_hashed
        of_untrained = is_read[first:][~self.keys.weight[first:].any(1)]
        if len(of_untrained) < _SPARE_KEYS or of_untrained.all():
            return _count_distinct(source)
        return round(-(len(is_read) - first) * math.log1p(-float(of_untrained.double().mean())))

    def _with_more_hashed_slots(self, budget: int, stats: DatasetStats) -> tuple[LinearArchitecture, Tensor]:
        """Return an architecture, and the old slot that each of its slots starts from.

        A key's slot is a fraction of their count, so each slot becomes a run of its copies.
        """
        old = self.architecture
        hashed = old.slots - old.first_hashed
        known = hashed // _SLOTS_PER_KEY if old.keys is None else old.keys
        keys = known + self._count_new_keys(stats.all_rows)
        first = (old.first_hashed or old.slots) if self.schema.sparse else 0
        size = _bytes_per_slot(self.schema, self.outputs)
        capacity = min((budget - old.centred * _BYTES_PER_CENTRE) // size, _MAX_SLOTS)
        factor = min(round(_SLOTS_PER_KEY * (keys + _SPARE_KEYS) / hashed), (capacity - first) // hashed)
        if factor <= 1:
            return replace(old, keys=keys), torch.arange(old.slots)
        copies = torch.arange(old.first_hashed, old.slots).repeat_interleave(factor)
        origins = torch.cat([torch.arange(first), copies])
        return replace(old, slots=len(origins), first_hashed=first, keys=keys), origins

    def _add_columns(self, stats: DatasetStats) -> "LinearModel":
        model = LinearModel(stats.schema, self.architecture, self.outputs)
        names = (self.schema.number_inputs, stats.schema.number_inputs)
        fit_transforms(stats, model.numbers, model.plain_numbers)
        model.numbers.take_over(self.numbers, places_among(*names))
        model.plain_numbers.take_over(self.plain_numbers, places_among(*names))
        model.number_weights[places_among(*names, blocks=3)] = self.number_weights
        model.keys = self.keys
        return model

    def _clear_slots_of(self, columns: set[str], source: GatheredRows) -> None:
        """Let the commonest ids of new columns start from 0, and not from the weight of an old id."""
        reads = torch.zeros(self.architecture.slots, dtype=torch.int64)
        for rows in source.in_order() if columns else ():
            for table, (name, ids) in enumerate(zip(self.schema.id_tables, rows.id_columns(), strict=True)):
                if name in columns:
                    slots = self.slots_of(torch.tensor(ids), torch.tensor(table))
                    reads.index_add_(0, slots, torch.ones_like(slots))
        counts, slots = reads.topk(int(_MAX_CLEARED_SHARE * len(reads)))
        self.keys.weight[slots[counts > 0]] = 0

    @torch.no_grad()
    def extend(self, budget: int, stats: DatasetStats, seed: int) -> "LinearModel":
        if stats.schema.features != self.schema.features:
            model = self._add_columns(stats).extend(budget, stats, seed)
            model._clear_slots_of(
                stats.schema.id_tables.keys() - self.schema.id_tables.keys(), stats.all_rows
            )
            return model
        architecture = old = self.architecture
        origins = torch.arange(old.slots)
        if old.hashes:
            architecture, origins = self._with_more_hashed_slots(budget, stats)
            logger.info(f"keys are hashed into {architecture.slots:,} slots, and were into {old.slots:,}")
        else:
            highest = _key_range(stats.all_rows)[0]
            if highest >= old.slots:
                architecture = _with_slots(old, highest, budget, stats, self.outputs)
        check_capacity(architecture.slots * self.outputs, stats.device)
        model = LinearModel(stats.schema, architecture, self.outputs)
        state = self.state_dict()
        for name, tensor in model.state_dict().items():
            is_by_slot = name in ("keys.weight", "exponents") and len(tensor)
            values = state[name][origins] if is_by_slot else state[name]
            tensor[: len(values)] = values
        model._scale_untrained_keys(stats.all_rows)
        return model

    @property
    def embedding_weight(self) -> Tensor:
        return self.keys.weight

    @property
    def bias(self) -> Tensor:
        return self.keys.bias

    @property
    def embedding_bytes(self) -> int:
        slots = self.architecture.slots * _bytes_per_slot(self.schema, self.outputs)
        return slots + self.architecture.centred * _BYTES_PER_CENTRE

    @property
    def widest_activation(self) -> int:
        return self.outputs + len(self.schema.number_inputs) + len(self.schema.id_tables) + 2

    def freeze_in_int8(self) -> None:
        self.keys = FrozenIndexLinear(to_int8(self.keys.weight.flatten()), self.architecture.slots, self.bias)

    def squared_inputs(self, stream: Iterable[Rows]) -> Tensor:
        squares = torch.zeros(self.architecture.slots, device=self.device)
        for rows in stream:
            slots, values, _ = self.entries(*rows.inputs(self.device)[1:])
            squares.index_add_(0, slots, values.square())
        return squares

    def slots_of(self, ids: Tensor, tables: Tensor) -> Tensor:
        high_half = (robe_key(ids, tables, self.salts) >> 32) & (2**32 - 1)
        first = self.architecture.first_hashed
        return first + (high_half * (self.architecture.slots - first) >> 32)

    @torch.no_grad()
    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        slots = self.slots_of(ids.to(self.device), features.to(self.device))
        return ~self.keys.weight[slots].any(1).cpu()

    def _unscaled_pairs(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slot and the value of each libsvm entry. A value of 0 is padding, and stays 0."""
        if self.architecture.takes_logs:
            values = values.sign() * values.abs().log1p()
        if self.architecture.centred:
            places = _places(self.centred_keys, keys)
            values = values - self.centres[places] * ((self.centred_keys[places] == keys) & (values != 0))
        fits = (keys >= 0) & (keys < (self.architecture.first_hashed or self.architecture.slots))
        if self.architecture.hashes:
            return torch.where(fits, keys, self.slots_of(keys, keys.new_zeros(1))), values
        return keys * fits, values * fits

    def _id_values(self, ids: Tensor) -> Tensor:
        """Return 1 for each single id. A sequence's items together weigh as one."""
        values = torch.ones_like(ids, dtype=torch.float32)
        parts = [values[:, : ids.shape[1] - len(self.schema.sequence_items)]]
        for span in map(self.schema.sequence_span, self.schema.sequences):
            is_filled = (ids[:, span] != int(BLANK_ID)).float()
            parts.append(is_filled * is_filled.sum(1, keepdim=True).clamp(min=1).rsqrt())
        return torch.cat(parts, 1) if self.schema.sequences else values

    def _with_lists(self, slots: Tensor, values: Tensor, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        """Put each row's lists after its single ids, of which these are [rows, ids]."""
        count, width = slots.shape
        device = slots.device
        lengths = (bags.offsets[1:] - bags.offsets[:-1]).view(len(self.schema.lists), count)
        sizes = width + lengths.sum(0)
        offsets = sizes.cumsum(0) - sizes
        starts = offsets + width + lengths.cumsum(0) - lengths
        tables = width + torch.arange(len(self.schema.lists), device=device)[:, None].expand_as(lengths)
        shares = lengths.clamp(min=1).float().rsqrt()  # a list weighs as one id
        # Keys after the last offset are as one more list, which weighs nothing and stays at the end.
        bag = bag_of_each(bags.offsets, bags.keys.shape[0])
        tables, shares = (functional.pad(each.flatten(), (0, 1))[bag] for each in (tables, shares))
        shifts = torch.cat([starts.flatten(), bags.offsets[-1:] + count * width]) - bags.offsets
        of_singles = (offsets[:, None] + torch.arange(width, device=device)).flatten()
        places = torch.cat([of_singles, torch.arange(bag.shape[0], device=device) + shifts[bag]])
        slots = torch.cat([slots.flatten(), self.slots_of(bags.keys, tables)])
        values = torch.cat([values.flatten(), shares])
        total = places.shape[0]
        return sums_by_row(slots, places, total), sums_by_row(values, places, total), offsets

    def entries(self, ids: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the slots, the values, and each row's offset."""
        if bags is not None and bags.values is not None:
            slots, values = self._unscaled_pairs(bags.keys, bags.values)
            scaled = values / powers_of_two(self.exponents[slots])
            return slots, scaled.clamp(-_LARGEST_VALUE, _LARGEST_VALUE), bags.offsets[:-1]
        count, width = ids.shape
        slots = self.slots_of(ids, torch.arange(width, device=ids.device)) if width else ids
        values = self._id_values(ids)
        if bags is not None:
            return self._with_lists(slots, values, bags)
        return slots.flatten(), values.flatten(), torch.arange(count, device=ids.device) * width

    def forward(self, numbers: Tensor, ids: Tensor, bags: Bags | None = None) -> Tensor:
        logits = self.keys(*self.entries(ids, bags))
        if self.schema.number_inputs:
            plain = self.plain_numbers(numbers)[:, : len(self.schema.number_inputs)]
            logits = logits + torch.cat([self.numbers(numbers), plain], 1) @ self.number_weights
        return logits if self.outputs > 1 else logits.squeeze(1)
