import tempfile
from pathlib import Path
from typing import Annotated

import typer

from hashweave.cli.console import reporting
from hashweave.cli.options import Device, resolve_device
from hashweave.sizes import format_size

_BUDGET = 2_000_000
_EPOCHS = 2


def demo(
    rows: Annotated[int, typer.Option(min=1000, help="Rows in the synthetic training log.")] = 400_000,
    device: Device = "auto",
) -> None:
    """Train on a synthetic Criteo-shaped log, and compare the result with the best possible."""
    import torch

    from hashweave.config import configure
    from hashweave.data.cardinalities import KAGGLE
    from hashweave.data.dataset import Dataset
    from hashweave.data.synthetic import write_click_log
    from hashweave.serving.predictor import Predictor
    from hashweave.tasks import row_task_for
    from hashweave.tasks.base import Scored
    from hashweave.training.fit import fit
    from hashweave.training.job import Job

    place = resolve_device(device)
    config = configure({"budget": _BUDGET, "epochs": _EPOCHS})
    with tempfile.TemporaryDirectory() as folder, reporting() as bar:
        log = Path(folder, "train.tsv")
        test_log = Path(folder, "test.tsv")
        typer.echo(f"writing a synthetic log of {rows:,} rows, with {sum(KAGGLE):,} possible ids", err=True)
        write_click_log(log, rows, seed=0)
        logits, labels = map(torch.as_tensor, write_click_log(test_log, rows // 8, seed=1))
        model, _, speed = fit(Job([log], None, config, place, [bar]))
        reached = Predictor(model).evaluate(Dataset([test_log], config.data).rows(model.schema))
    best = row_task_for(model.schema).measure([Scored(logits, labels, torch.ones_like(logits))])
    full_tables = sum(KAGGLE) * model.architecture.dim * model.embedding_weight.element_size()
    used = model.embedding_bytes
    print(
        f"Test AUC    {reached['auc']:.4f} on {reached['rows']:,} new synthetic rows; "
        f"best possible {best['auc']:.4f}\n"
        f"Speed       {speed:,.0f} samples/s on {place}\n"
        f"Embeddings  {format_size(used)}; full tables would need {format_size(full_tables)}, "
        f"{full_tables / used:,.0f} times as much"
    )
