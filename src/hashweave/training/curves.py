"""What `train` leaves beside a model: a log of its checks, and a plot of those and of its calibration."""

from pathlib import Path
from typing import Any

import numpy as np

from hashweave.data.cache import RowCache
from hashweave.models.click import ClickModel
from hashweave.serving.score import probabilities, score
from hashweave.training.loop import Outcome, Watcher
from hashweave.training.outputs import write_plot, write_table

LOG, PLOT = NAMES = ("learning-curve.csv", "learning-curve.png")
_GROUPS = 20


def calibration_points(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean prediction and the share of positives, in groups of about one size. Ties stay together."""
    edges = np.quantile(logits, np.linspace(0, 1, _GROUPS + 1)[1:-1])
    groups = np.unique(np.searchsorted(edges, logits), return_inverse=True)[1]
    sizes = np.bincount(groups)
    return np.bincount(groups, probabilities(logits)) / sizes, np.bincount(groups, labels) / sizes


def write_curves(
    folder: Path, outcome: Outcome, model: ClickModel, validation: RowCache, watcher: Watcher
) -> None:
    header = ["epoch", "training_logloss", "auc", "logloss", "accuracy", "calibration"]
    rows = [[check.epoch, check.training_logloss, *check.validation[1:]] for check in outcome.checks]
    write_table(folder / LOG, header, rows)
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    # Made at once: small arrays kept between the batches' large ones would fragment the heap.
    scored, start = np.empty((2, validation.count), np.float32), 0
    for logits, labels in score(model, validation.in_order()):
        scored[:, start : start + len(logits)] = logits, labels
        start += len(logits)
    predicted, observed = calibration_points(scored[0], scored[1])

    def draw(figure: Any) -> None:
        figure.set_size_inches(12, 3.8)
        losses, aucs, calibration = figure.subplots(1, 3)
        losses.plot(columns["epoch"], columns["training_logloss"], ".-", label="training")
        losses.plot(columns["epoch"], columns["logloss"], ".-", label="validation")
        aucs.plot(columns["epoch"], columns["auc"], ".-", color="C1")
        for axes, title in ((losses, "Log loss"), (aucs, "Validation AUC")):
            axes.axvline(outcome.best_epoch, color="grey", linestyle=":", label="saved")
            axes.set(title=title, xlabel="epoch")
        losses.legend()
        reach = [0, max(predicted.max(), observed.max())]
        calibration.plot(reach, reach, color="grey", linestyle=":")
        calibration.plot(predicted, observed, "o", color="C1")
        calibration.set(
            title="Calibration on the validation rows", xlabel="predicted", ylabel="share of positives"
        )

    write_plot(folder / PLOT, draw, watcher)
