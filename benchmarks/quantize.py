"""`hw.quantize` beside the usual ways to shrink trained tables, with no training afterwards."""

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))  # measure this checkout

import language
import numpy as np
import pyarrow.compute
import pyarrow.csv
import report
import torch
from contenders import WrongResultError
from machine import describe_machine
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import hashweave as hw
from hashweave.models.networks.dcn import DcnV2
from hashweave.sizes import format_size

RATIOS = (4, 16, 64)
RATINGS = {"bgg": ("user_id", "game_id"), "books": ("user_id", "isbn")}
_BATCH = 4096
_SHOWN_ROWS = 400_000  # to `quantize`
_SHOWN_WINDOWS = 64
_TEST_WINDOWS = 48
_PQ_TRAINING_ROWS = 10_000


class Case(NamedTuple):
    model: nn.Module
    tables: list[str]
    data: list[Any]  # some of the training inputs
    judge: Callable[[nn.Module], str]


def integers(table: Tensor, size: int, bits: int) -> Tensor | None:
    """With a float16 scale and offset for each row, which are not held against the size."""
    if table.numel() * bits > 8 * size:
        return None
    low = table.amin(1, keepdim=True).half().float()
    scale = ((table.amax(1, keepdim=True) - low) / (2**bits - 1)).half().float().clamp(min=1e-12)
    return low + scale * ((table - low) / scale).round().clamp(0, 2**bits - 1)


def truncated_svd(table: Tensor, size: int) -> Tensor | None:
    """Of the centred table, with factors in float16."""
    rank = min(size // (2 * sum(table.shape)), table.shape[1])
    if not rank:
        return None
    mean = table.mean(0)
    basis = torch.linalg.svd(table - mean, full_matrices=False).Vh[:rank].half().float()
    return mean + ((table - mean) @ basis.T).half().float() @ basis


def product_quantizer(table: Tensor, size: int) -> Tensor | None:
    """Faiss's, with as many chunks as fit, at the width of code that comes closest."""
    import faiss

    rows, dim = table.shape
    results = []
    for bits in range(2, 9):
        left = 8 * (size - 2**bits * dim * 4)
        fitting = [count for count in range(1, dim + 1) if dim % count == 0 and rows * count * bits <= left]
        if fitting and rows >= 2**bits:
            results.append((max(fitting) * bits, bits, max(fitting)))
    decoded = []
    for _, bits, chunks in sorted(results)[-2:]:
        quantizer = faiss.ProductQuantizer(dim, chunks, bits)
        quantizer.cp.min_points_per_centroid = 1
        quantizer.train(table[torch.randperm(rows)[:_PQ_TRAINING_ROWS]].numpy())
        decoded.append(torch.from_numpy(quantizer.decode(quantizer.compute_codes(table.numpy()))))
    return min(decoded, key=lambda values: float((values - table).norm()), default=None)


RIVALS: dict[str, Callable[[Tensor, int], Tensor | None]] = {
    "int8": lambda table, size: integers(table, size, 8),
    "int4": lambda table, size: integers(table, size, 4),
    "SVD": truncated_svd,
    "Faiss PQ": product_quantizer,
}


def _with_rival(case: Case, rival: Callable[[Tensor, int], Tensor | None], ratio: int) -> str:
    model = copy.deepcopy(case.model)
    for name in case.tables:
        weight = model.get_submodule(name).weight.detach()
        values = rival(weight, weight.nbytes // ratio)
        if values is None:
            return ""
        weight.copy_(values)
    return case.judge(model)


def _with_codes(case: Case, budget: int, data: list[Any] | None) -> tuple[str, float]:
    model = copy.deepcopy(case.model)
    start = time.perf_counter()
    hw.quantize(model, budget, data=data, include=case.tables)
    seconds = time.perf_counter() - start
    layers = [model.get_submodule(name) for name in case.tables]
    if sum(layer.scheme.nbytes + layer.memory.weight.nbytes for layer in layers) > budget:
        raise WrongResultError("the codes pass their budget")
    return case.judge(model), seconds


def compare(name: str, case: Case) -> Iterator[report.Row]:
    size = sum(case.model.get_submodule(table).weight.nbytes for table in case.tables)
    title = f"{name}: {case.judge(case.model)} in {format_size(size)}"
    for ratio in RATIOS:
        torch.manual_seed(0)
        row = {"Model": title * (ratio == RATIOS[0]), "Bytes": f"1/{ratio}"}
        row |= {rival: _with_rival(case, shrink, ratio) for rival, shrink in RIVALS.items()}
        row["`quantize`"] = _with_codes(case, size // ratio, None)[0]
        row["With `data`"], seconds = _with_codes(case, size // ratio, case.data)
        yield row | {"Its seconds": f"{seconds:.0f}"}


def _tables(sizes: list[int], dim: int) -> nn.ModuleList:
    values = (torch.randn(size, dim) / 100 for size in sizes)
    return nn.ModuleList(hw.nn.Embedding.from_pretrained(each, freeze=False) for each in values)


class Factorization(nn.Module):
    """A vector that all of a table's rows share does the work of the other table's biases."""

    def __init__(self, sizes: list[int], dim: int = 64) -> None:
        super().__init__()
        self.tables = _tables(sizes, dim)
        self.shared = nn.Parameter(torch.randn(2, dim) / 8)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, ids: Tensor) -> Tensor:
        users, items = (table(column) for table, column in zip(self.tables, ids.T, strict=True))
        return ((users + self.shared[0]) * (items + self.shared[1])).sum(1) + self.bias


class Dcn(nn.Module):
    def __init__(self, sizes: list[int], dim: int = 32) -> None:
        super().__init__()
        self.tables = _tables(sizes, dim)
        self.network = DcnV2(0, len(sizes), dim, top=(64, 32))
        self.network.head = nn.Linear(self.network.width, 1)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(column) for table, column in zip(self.tables, ids.T, strict=True)], 1)
        return self.network(vectors.new_empty(len(ids), 0), vectors)


Ratings = tuple[Tensor, Tensor]  # ids and labels


def read_ratings(folder: Path, name: str) -> tuple[list[Ratings], list[int]]:
    """Return the training, validation and test rows, and the tables' sizes. Row 0 is for new ids."""
    options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(RATINGS[name], "string"))
    files = [
        pyarrow.csv.read_csv(folder / f"{name}_{part}.csv.gz", None, None, options)
        for part in ("train", "test")
    ]
    held_out = len(files[0]) // 20
    parts = [files[0][held_out:], files[0][:held_out], files[1]]
    known = {column: parts[0][column].unique() for column in RATINGS[name]}
    found = []
    for part in parts:
        places = [pyarrow.compute.index_in(part[column], ids).fill_null(-1) for column, ids in known.items()]
        ids = torch.from_numpy(np.stack([each.to_numpy() for each in places], 1)).long() + 1
        found.append((ids, torch.tensor(part["label"].to_numpy()).float()))
    return found, [len(ids) + 1 for ids in known.values()]


@torch.no_grad()
def auc_of(model: nn.Module, ratings: Ratings) -> float:
    ids, labels = ratings
    return roc_auc_score(labels, torch.cat([model(part) for part in ids.split(_BATCH)]))


def trained(model: nn.Module, training: Ratings, validation: Ratings) -> nn.Module:
    """Return the model after its best epoch."""
    ids, labels = training
    optimizer = hw.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.1)
    best = (0.0, model)
    while True:
        for rows in torch.randperm(len(ids)).split(_BATCH):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(ids[rows]), labels[rows]).backward()
            optimizer.step()
        optimizer.zero_grad()
        auc = auc_of(model, validation)
        if auc <= best[0]:
            return best[1]
        best = (auc, copy.deepcopy(model))


def ratings(folder: Path) -> Iterator[report.Row]:
    for name in RATINGS:
        (training, validation, test), sizes = read_ratings(folder, name)
        for title, kind in (("factorisation", Factorization), ("DCNv2", Dcn)):
            torch.manual_seed(0)
            model = trained(kind(sizes), training, validation)
            data = list(training[0][:_SHOWN_ROWS].split(4 * _BATCH))
            case = Case(
                model, ["tables.0", "tables.1"], data, lambda each, test=test: f"{auc_of(each, test):.4f}"
            )
            yield from compare(f"{name}, {title}", case)


def language_case(name: str, text: Path, part: int = 2) -> Case:
    """`part` is that of `language.split` on which to judge."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    parts = language.split(tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0])
    shown = parts[0][:: len(parts[0]) // _SHOWN_WINDOWS][:_SHOWN_WINDOWS]
    judged = parts[part][:: len(parts[part]) // _TEST_WINDOWS][:_TEST_WINDOWS]

    def perplexity(model: nn.Module) -> str:
        return f"{math.exp(language.held_out_loss(lambda ids: model(ids).logits, judged, 8)):,.4g}"

    table = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
    return Case(model, [table], list(shown.split(4)), perplexity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the folder of the files of ratings, or a text")
    parser.add_argument("--pretrained", help="a Hugging Face language model, whose token table to shrink")
    arguments = parser.parse_args()
    if arguments.pretrained:
        case = language_case(arguments.pretrained, arguments.path)
        name, rows = "quantized tokens", compare(arguments.pretrained.split("/")[-1], case)
    else:
        name, rows = "quantized ratings", ratings(arguments.path)
    report.replace_figures(name, rows, describe_machine("cpu"))
    report.remake_tables()


if __name__ == "__main__":
    main()
