"""What each rank runs in the tests of torchrun: several commands, so that they share one start.

Each is a line of the file `commands`. After each it notes the exit status and this replica's weights.
"""

import hashlib
import json
import os
import signal
import weakref
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

from hashweave.cli import main
from hashweave.data.inference import sample
from hashweave.data.sources import lines
from hashweave.io import learning_curve
from hashweave.models import neural
from hashweave.training.trainer import Trainer
from tests.support import exit_rank

lines.BLOCK_BYTES = 2**12
sample._MAX_ROWS = 2000
neural.ID_DROPOUT = 0  # each rank would draw other ids than a lone process does
results, weights, groups, usual = [], [], [], Trainer.train_step


def update(training, batch):
    usual(training, batch)
    weights.append(hashlib.sha256(safetensors.torch.save(training.model.state_dict())).hexdigest())
    if training.step == 3 and command.endswith("stopped") and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)


def share_the_default_group():
    """It cannot be made twice on one store. A command's other group is made and destroyed as ever."""
    dist.init_process_group("gloo")
    usual_new_group = dist.new_group
    destroy = dist.destroy_process_group

    def new_group(**options):
        groups.append(weakref.ref(usual_new_group(**options)))
        return groups[-1]()

    dist.init_process_group = lambda _: None
    dist.new_group = new_group
    dist.destroy_process_group = lambda _: destroy(groups[-1]())


if __name__ == "__main__":
    Trainer.train_step, learning_curve.write_plot = update, lambda *_: None
    share_the_default_group()
    for command in Path("commands").read_text().splitlines():
        try:
            main([*command.replace("RANK", os.environ["RANK"]).split(), "--device", "cpu"])
        except SystemExit as stop:
            results.append({"status": int(stop.code or 0), "weights": weights.copy()})
            assert groups[-1]() is None, f"gloo's threads outlive {command}, and could abort its exit"
        weights.clear()
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
    exit_rank()
