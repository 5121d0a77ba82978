"""A sweep's results, as a table and as a plot."""

import statistics
from typing import Any, NamedTuple

from hashweave.sizes import format_size
from hashweave.terminal import aligned


class Result(NamedTuple):
    method: str
    budget: int
    seed: int
    embedding_bytes: int
    auc: float
    logloss: float


def _aucs(results: list[Result]) -> dict[str, dict[int, list[float]]]:
    """By method, and then by budget."""
    aucs: dict[str, dict[int, list[float]]] = {}
    for result in results:
        aucs.setdefault(result.method, {}).setdefault(result.budget, []).append(result.auc)
    return aucs


def _cell(aucs: list[float]) -> str:
    return f"{statistics.mean(aucs):.4f}" + (f" ({statistics.stdev(aucs):.4f})" if len(aucs) > 1 else "")


def as_table(results: list[Result]) -> str:
    aucs, seeds = _aucs(results), len({result.seed for result in results})
    table = [["", *map(format_size, aucs[results[0].method])]]
    table += [[method, *map(_cell, by_budget.values())] for method, by_budget in aucs.items()]
    title = "Validation AUC" + (
        f": the mean of {seeds} seeds, and their standard deviation" if seeds > 1 else ""
    )
    return "\n".join([title, *aligned(table)])


def draw(results: list[Result], figure: Any) -> None:
    axes = figure.subplots()
    for index, (method, by_budget) in enumerate(_aucs(results).items()):
        means = [statistics.mean(aucs) for aucs in by_budget.values()]
        axes.plot(list(by_budget), means, "o-" if index == 0 else ".--", label=method, color=f"C{index}")
        axes.vlines(
            list(by_budget),
            *([edge(aucs) for aucs in by_budget.values()] for edge in (min, max)),
            f"C{index}",
        )
    budgets = sorted({result.budget for result in results})
    axes.set(xscale="log", xlabel="budget for the embeddings", ylabel="validation AUC, with the seeds' range")
    axes.set_xticks(budgets, list(map(format_size, budgets)))
    axes.minorticks_off()
    axes.legend()
