"""Beside a saved model: a table of its evaluations, and a plot of those and of its calibration."""

import csv
from pathlib import Path
from typing import Any

from hashweave.io.files import write_plot, write_table
from hashweave.models.base import Model
from hashweave.tasks import task_for
from hashweave.terminal import on_one_line

TABLE = "learning-curve.csv"
PLOT = "learning-curve.png"


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Return the table's rows. A model is whole without them."""
    lines = (folder / TABLE).read_bytes().decode().splitlines() if (folder / TABLE).is_file() else []
    rows = csv.DictReader(lines)
    return [{name: float(text) if text else None for name, text in row.items()} for row in rows]


def write_history(folder: Path, model: Model, history: list[dict[str, Any]]) -> None:
    if not history:
        for name in (TABLE, PLOT):  # they would show an earlier model
            (folder / name).unlink(missing_ok=True)
        return
    write_table(folder / TABLE, history)
    task = task_for(model.schema)
    columns = {name: [row[name] for row in history] for name in history[0]}

    def draw(figure: Any) -> None:
        curve: Any = model.record.get("calibration_curve")
        figure.set_size_inches(12 if curve else 8, 3.8)
        losses, scores, *others = figure.subplots(1, 3 if curve else 2)
        losses.plot(columns["epoch"], columns[f"training_{task.loss_name}"], ".-", label="training")
        losses.plot(columns["epoch"], columns[task.loss_name], ".-", label="validation")
        scores.plot(columns["epoch"], columns[task.score_name], ".-", color="C1")
        for axes, title in ((losses, task.loss_name), (scores, f"validation {task.score_name}")):
            axes.axvline(model.record["best_epoch"], color="grey", linestyle=":", label="saved")
            axes.set_title(on_one_line(title), parse_math=False)
            axes.set_xlabel("epoch")
        losses.legend()
        for calibration in others:
            calibration.plot(*curve, "o", color="C1")
            calibration.plot(curve[0], curve[0], color="grey", linestyle=":")
            calibration.set(title="calibration on the validation rows", xlabel="predicted", ylabel="observed")

    write_plot(folder / PLOT, draw)
