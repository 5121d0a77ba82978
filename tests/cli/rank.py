"""What each rank runs in the tests of torchrun: several commands, so that they share one start.

Each is a line of the file `commands`. After each it notes the exit status and this replica's weights.
"""

import hashlib
import json
import os
import signal
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

from hashweave.cli import main
from hashweave.data.inference import sample
from hashweave.data.sources import lines
from hashweave.io import learning_curve
from hashweave.models import neural
from hashweave.training.trainer import Trainer

lines.BLOCK_BYTES = 2**12
sample._MAX_ROWS = 2000
neural.ID_DROPOUT = 0  # each rank would draw other ids than a lone process does
results, weights, usual = [], [], Trainer.train_step


def update(training, batch):
    usual(training, batch)
    weights.append(hashlib.sha256(safetensors.torch.save(training.model.state_dict())).hexdigest())
    if training.step == 3 and command.endswith("stopped") and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    Trainer.train_step, learning_curve.write_plot = update, lambda *_: None
    dist.init_process_group("gloo")
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    for command in Path("commands").read_text().splitlines():
        try:
            main([*command.replace("RANK", os.environ["RANK"]).split(), "--device", "cpu"])
        except SystemExit as stop:
            results.append({"status": int(stop.code or 0), "weights": weights.copy()})
        weights.clear()
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
