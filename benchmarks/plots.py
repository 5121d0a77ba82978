"""The README's two plots, from the stored results."""

from typing import Any

import report
import step_tables
from matplotlib.figure import Figure

from hashweave.sizes import parse_size

PICTURE = report.PAGES[0].with_name("overview.png")
_SHARES = ("1/1000", "1/100", "1/10")


def _draw_speed(axes: Any, table: dict[str, Any]) -> None:
    speedups = {name: times.speedups() for name, times in step_tables.by_workload(table["rows"]).items()}
    for index, share in enumerate(_SHARES):
        places = [workload + 0.27 * (index - 1) for workload in range(len(speedups))]
        heights = [each[index] for each in speedups.values()]
        bars = axes.bar(
            places, heights, 0.27, color="C0", alpha=1 - 0.35 * index, label=f"in {share} of the memory"
        )
        axes.bar_label(bars, fmt="%.1f", fontsize="x-small")
    axes.axhline(1, color="0.3", linestyle="--", linewidth=1, label="FBGEMM, on full tables")
    axes.set_xticks(
        range(len(speedups)), [name.replace(", batch ", ",\n") for name in speedups], fontsize="small"
    )
    title = f"Speed of the embeddings' training step\n{table['hardware']}"
    axes.set(title=title, ylabel="times FBGEMM's speed")
    axes.legend(frameon=False, fontsize="small")


def _draw_quality(axes: Any, table: dict[str, Any]) -> None:
    budgets = [title.removeprefix("Books, ") for title in table["rows"][0] if title.startswith("Books")]
    sizes = list(map(parse_size, budgets))
    by_kind: dict[str, list[list[float]]] = {}
    for row in table["rows"]:
        aucs = [float(row[f"Books, {budget}"].split()[0]) for budget in budgets]
        by_kind.setdefault(row["Method"].rsplit(", ", 1)[0], []).append(aucs)
    for index, (kind, by_bits) in enumerate(by_kind.items()):
        axes.plot(sizes, list(map(max, zip(*by_bits, strict=True))), ".--" if index else "o-", label=kind)
    title = "AUC for the bytes, on Book-Crossing\nBaselines at the best of 32, 8 and 4 bits"
    axes.set(
        title=title, xscale="log", xlabel="embedding bytes; full tables take 16.9 MB", ylabel="validation AUC"
    )
    axes.set_xticks(sizes, budgets)
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize="small")


def redraw() -> None:
    figures, figure = report.read_figures(), Figure((10, 3.4), layout="constrained")
    speed, quality = figure.subplots(1, 2)
    _draw_speed(speed, figures["cuda embedding-step"])
    _draw_quality(quality, figures["sweep"])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=100, metadata={"Software": None})
