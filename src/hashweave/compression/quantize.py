"""`quantize`: learns codes for a model's tables, and only then changes the model."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hashweave.compression.choose import LEFT_OUT, Patterns, Weight, check_unwrapped, find_tables, skipped
from hashweave.compression.coded_layers import build_coded_layers
from hashweave.compression.hugging_face import extend_save_pretrained
from hashweave.compression.replace import install, reads_padding
from hashweave.compression.report import LOADING_NOTE, Quantized, Report, has_save_pretrained
from hashweave.memory import Memory
from hashweave.quantization import sensitivity
from hashweave.quantization.allocation import Coded, code_tables, smallest_size
from hashweave.quantization.residual import rows_at_once
from hashweave.schemes.codes import Codes
from hashweave.sizes import format_size, parse_size


def _budget_for_codes(tables: list[Weight], budget: int) -> int:
    kept = [table for table in tables if table.reason is not None]
    kept_bytes = sum(table.nbytes for table in kept)
    needed = kept_bytes + sum(smallest_size(table.parameter) for table in tables if table.reason is None)
    if needed > budget:
        largest = sorted(kept, key=lambda table: -table.nbytes)[:3]
        named = (f"{each.holders[0].name}, {format_size(each.nbytes)} ({each.reason})" for each in largest)
        cause = f"with one bit for each row, the tables take {needed:,} bytes"
        if len(kept) == len(tables):
            cause = f"no table can be quantised, and they take {needed:,} bytes"
        hint = "Raise it, or choose the tables that it is for with include= or exclude="
        staying = f". The largest that stay as they are: {'; '.join(named)}" if kept else ""
        raise ValueError(f"a budget of {format_size(budget)} is too small: {cause}. {hint}{staying}")
    return budget - kept_bytes


def _check_values(tables: list[Weight]) -> None:
    for table in tables:
        name = table.holders[0].name
        if table.parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, and other tables are not. Load its values first")
        if not all(part.float().isfinite().all() for part in _blocks(table.as_matrix)):
            raise ValueError(f"{name} has NaN or infinite weights, which would spoil its codebooks")


def _blocks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(rows_at_once(matrix.shape[1]))


@contextlib.contextmanager
def _padding_with_gradients(tables: list[Weight]) -> Iterator[None]:
    """A padding row that holds values is read like any other, though torch gives it no gradient."""
    holders = (holder for table in tables if reads_padding(table) for holder in table.holders)
    paddings = {holder.module: holder.module.padding_idx for holder in holders if holder.kind == "Embedding"}
    try:
        for module in paddings:
            module.padding_idx = None
        yield
    finally:
        for module, padding_idx in paddings.items():
            module.padding_idx = padding_idx


def _learn(model: nn.Module, tables: list[Weight], budget: int, data: Iterable[Any] | None) -> list[Coded]:
    if all(table.parameter.is_meta for table in tables):
        zeros = torch.zeros((), dtype=torch.uint8, device="cpu")
        schemes = [Codes(zeros.expand(len(table.parameter)), 1) for table in tables]
        return [Coded(scheme, torch.empty(())) for scheme in schemes]
    _check_values(tables)
    generator = torch.Generator("cpu").manual_seed(0)
    values = [table.as_matrix for table in tables]
    if data is None:
        sensitivities = list(map(sensitivity.assumed, values))
    else:
        with _padding_with_gradients(tables):
            sensitivities = sensitivity.measured(model, [each.parameter for each in tables], data, generator)
    with torch.autocast(values[0].device.type, enabled=False):
        return code_tables(values, sensitivities, budget, generator)


def _memory_of(table: Weight, coded: Coded) -> Memory:
    old = table.parameter
    memory = coded.scheme.new_memory(old.shape[1], dtype=old.dtype, device="meta")
    if not old.is_meta:
        memory.load_state_dict({"weight": coded.codebooks.flatten()}, assign=True)
    return memory.requires_grad_(old.requires_grad)


def _fit_error(table: Weight, layer: Any) -> float | None:
    """Return the norm of the change over that of the table."""
    if table.parameter.is_meta:
        return None
    missed = whole = 0.0
    start = 0
    for old in _blocks(table.as_matrix):
        new = layer._rows(layer.memory.weight, torch.arange(start, start + len(old), device=old.device))
        missed += float((new.double() - old).square().sum())
        whole += float(old.double().square().sum())
        start += len(old)
    return math.sqrt(missed / whole) if whole else 0.0


def _notes(model: nn.Module, tables: list[Weight], has_data: bool) -> tuple[str, ...]:
    if tables[0].parameter.is_meta:
        return ("The tables have no values yet. Give them some with load_state_dict(state, assign=True).",)
    notes = ["To train the model further, build its optimizer after this call."]
    if not has_data:
        notes.append("With data=, the rows and directions that matter would get more of the budget.")
    return (*notes, *[LOADING_NOTE] * has_save_pretrained(model))


@torch.inference_mode(False)  # its tensors could never be trained
@torch.no_grad()
def quantize(
    model: nn.Module,
    budget: int | str,
    *,
    data: Iterable[Any] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Report:
    """Turn a trained model's tables into codes, in place. They keep what they learned, and stay trainable.

    The tables are the `Embedding` and `EmbeddingBag` layers of torch, hashweave and TorchRec. A linear layer
    that is tied to one stays tied.

    Args:
        model: Any module. One on the meta device gets layers that wait for `load_state_dict`.
        budget: Bytes, as a count or as text such as "100MB", for all tables: their codes and codebooks, and
            those that stay as they are. The model's other parameters do not count.
        data: Batches of the model's inputs, which tell the rows and the directions that matter. A tuple or a
            list is passed as arguments, a dict as keywords, and anything else as the one argument.
        include: The modules whose tables to quantise, by names with wildcards or by classes. By default all.
            What it leaves out does not count against the budget.
        exclude: The modules to leave as they are, in the same form. They do not count either.

    Returns:
        A report with `replaced`, `skipped`, `bytes_before`, `bytes_after` and `notes`.

    Raises:
        TypeError: If DistributedDataParallel, FSDP2 or TorchScript already holds the parameters, or `data` is
            one batch and no iterable of them.
        ValueError: If the budget is too small, there is no table, a pattern matches nothing, a weight is not
            finite, or `data` is empty. After any error the model is as it was.

    Examples:
        >>> table = torch.nn.Embedding.from_pretrained(torch.randn(2000, 2) @ torch.randn(2, 16))
        >>> before = table(torch.arange(2000))
        >>> report = hw.quantize(table, "8kB")  # of 128 kB
        >>> report.bytes_after <= 8000
        True
        >>> bool((table(torch.arange(2000)) - before).norm() < 0.1 * before.norm())
        True
    """
    check_unwrapped(model, "quantize")
    if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable | None):
        raise TypeError(f"data is an iterable of batches, not a {type(data).__name__}: pass [batch]")
    limit = parse_size(budget)
    tables = find_tables(model, limit, include, exclude)
    counted = [table for table in tables if table.reason != LEFT_OUT]
    before = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if sum(table.nbytes for table in counted) <= limit:
        note = f"Nothing was replaced: the tables already fit in {format_size(limit)}."
        return Report({}, skipped(tables, "the budget has room for it"), before, before, None, (note,))

    chosen = [table for table in counted if table.reason is None]
    codes = _learn(model, chosen, _budget_for_codes(counted, limit), data)
    built = []
    replaced = {}
    after = before
    for table, coded in zip(chosen, codes, strict=True):
        layers = build_coded_layers(table, _memory_of(table, coded), coded.scheme)
        size = coded.scheme.nbytes + layers[0].memory.weight.nbytes
        error = _fit_error(table, layers[0])
        for holder, layer in zip(table.holders, layers, strict=True):
            tied_to = None if layer is layers[0] else table.holders[0].name
            replaced[holder.name] = Quantized(str(holder.kind), table.nbytes, error, tied_to, size)
            built.append((holder, layer))
        after += size - table.nbytes
    report = Report(
        replaced, skipped(tables, None), before, after, None, _notes(model, chosen, data is not None)
    )

    for holder, layer in built:
        install(holder, layer)
    extend_save_pretrained()
    return report
