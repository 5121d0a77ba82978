"""The README's two plots, from the stored results."""

from typing import Any

import report
from matplotlib.figure import Figure

from hashweave.sizes import parse_size

PICTURE = report.PAGES[0].with_name("overview.png")
_STEPS = ("hashweave", "torch, at its best", "torch, eager")


def _draw_speed(axes: Any, table: dict[str, Any]) -> None:
    row = table["rows"][0]
    bars = axes.barh(_STEPS, [float(row[name]) for name in _STEPS], color=["C0", "0.6", "0.6"], height=0.6)
    axes.bar_label(bars, [f"{row[name]} ms" for name in _STEPS], padding=3)
    title = f"A DLRM training step, batch 65,536\n{table['hardware']}"
    axes.set(title=title, xlabel="ms; torch has 1,000 times the embedding memory")
    axes.invert_yaxis()
    axes.margins(x=0.18)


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
    _draw_speed(speed, figures["cuda step"])
    _draw_quality(quality, figures["sweep"])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=100, metadata={"Software": None})
