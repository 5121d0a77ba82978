import csv
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from hashweave.data import cache
from hashweave.io.files import locked
from hashweave.training.trainer import Trainer
from tests.cli.support import assert_same_run, saved, write_libsvm, write_log
from tests.support import ROOT, run_python

TRAIN = "train log --epochs 3 --budget 2kB --device cpu"
CHECKPOINT = Path("m/checkpoint.safetensors")


@pytest.fixture
def interrupt(hashweave, monkeypatch):
    """Runs a command, and sends it a signal in the given step."""

    def run(command, step, number=signal.SIGINT):
        usual, ignored = Trainer.train_step, signal.signal(signal.SIGINT, signal.default_int_handler)

        def update(training, batch):
            usual(training, batch)
            if training.step == step:
                signal.raise_signal(number)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "train_step", update)
            assert f"stopped after step {step}" in hashweave(command, fails=True)
        assert signal.signal(signal.SIGINT, ignored) is signal.default_int_handler

    return run


@pytest.mark.parametrize("flags", ["", "--model dlrm --multi request:-", "--model linear", "--init-from old"])
def test_runs_that_are_stopped_end_bit_for_bit_alike(hashweave, interrupt, monkeypatch, flags):
    monkeypatch.setattr(cache, "PAGE_BYTES", 2**10)
    monkeypatch.setattr(cache, "WINDOW_BYTES", 2**14)
    write_log("log", 6000, 0)
    write_log("yesterday", 600, 1)
    hashweave("train yesterday --out old --epochs 1 --budget 2kB")
    hashweave(f"{TRAIN} --out unbroken {flags}")
    epoch = -(-5400 // saved("unbroken")["training"]["batch_size"])
    for step, number in ((1, signal.SIGINT), (epoch, signal.SIGTERM), (epoch + 10, signal.SIGINT)):
        interrupt(f"{TRAIN} --out m {flags} --resume", step, number)
    assert "train --resume finishes it" in hashweave("predict m log", fails=True)
    shutil.rmtree("old")
    hashweave("train log --out m --resume --device cpu")
    assert f"resuming after step {epoch + 10}" in hashweave.notes
    assert_same_run("m", "unbroken")


def test_many_classes_resume_on_each_device(hashweave, interrupt, real_device, request):
    if real_device == "cuda":
        request.getfixturevalue("deterministic")
    write_libsvm("log", 1000, 1, ("a", "b", "c"))
    command = f"train log --epochs 2 --device {real_device}"
    hashweave(f"{command} --out unbroken")
    interrupt(f"{command} --out m", 20)
    hashweave(f"{command} --out m --resume")
    assert_same_run("m", "unbroken")


def test_a_checkpoint_moves_between_devices(hashweave, interrupt, real_device):
    write_log("log", 3000, 0)
    hashweave(f"{TRAIN} --out unbroken")
    interrupt(f"{TRAIN} --out m", 5)
    interrupt(f"train log --out m --resume --device {real_device}", 20)
    hashweave(f"{TRAIN} --out m --resume")
    assert ("the rounding may change" in hashweave.notes) == (real_device != "cpu")
    assert saved("m")["training"]["validation"] == pytest.approx(
        saved("unbroken")["training"]["validation"], abs=1e-3
    )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_ten_runs_that_are_killed_at_random(hashweave):
    write_log("log", 5000, 0)
    script, flags = (ROOT / "tests/cli/kill_at_random.py").read_text(), TRAIN.split()[1:]
    result = run_python(
        script, 10, *flags, "--checkpoint-every", 3, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stderr
    assert "mid-write" in result.stdout
    assert "resuming after step" in result.stderr
    for run in range(10):
        assert_same_run(f"killed-{run}", "unbroken")


@pytest.mark.parametrize("name", ["checkpoint", "weights", "model.json", "learning-curve.csv"])
def test_a_full_disk_loses_nothing(hashweave, monkeypatch, name):
    write_log("log", 3000, 0)
    hashweave(f"{TRAIN} --out unbroken")
    usual = os.fsync

    def fsync(descriptor):
        if CHECKPOINT.exists() and any(Path("m").glob(f".{name}*.partial")):
            raise OSError(28, "No space left on device")
        usual(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in hashweave(f"{TRAIN} --out m --checkpoint-every 7", fails=True)
    hashweave(f"{TRAIN} --out m --resume")
    assert "resuming after step" in hashweave.notes
    assert_same_run("m", "unbroken")


def test_only_the_same_training_is_resumed(hashweave, interrupt):
    write_log("log", 3000, 0)
    write_log("other", 3000, 1)
    interrupt(f"{TRAIN} --out m", 15)
    before = CHECKPOINT.read_bytes()
    for command, cause in {
        "log": "holds an unfinished training. Pass --resume",
        "other --resume": "was begun on other rows",
        "log --resume --valid other": "was begun on other rows",
        "log --resume --seed 1": "was begun with --seed 0",
        "log --resume --budget 1MB": "was begun with --budget 2000",
        "log --resume --model dlrm": "was begun with --model dcn",
        "log --resume --init-from x": "was begun without --init-from",
        "log --resume --drop price": "cannot become 'dropped'",
        "log --resume --epochs 1": "is past --epochs 1",
    }.items():
        assert cause in hashweave(f"train {command} --out m", fails=True)
        assert CHECKPOINT.read_bytes() == before
    hashweave("train log --out m --resume --epochs 4")
    assert saved("m")["training"]["epochs"] == 4


def test_a_finished_training_is_not_done_twice(hashweave, interrupt):
    write_log("monday", 600, 0)
    write_log("tuesday", 600, 1)
    hashweave("train monday --out m --epochs 2")
    assert "already holds the model of this training" in hashweave("train monday --out m --resume")
    assert "trained on other rows" in hashweave("train tuesday --out m --resume", fails=True)
    assert "trained with other settings" in hashweave("train monday --out m --resume --epochs 3", fails=True)
    nightly, monday = "train tuesday --out m --init-from m --overwrite --resume --epochs 2", saved("m")
    interrupt(nightly, 2)
    assert saved("m") == monday
    assert "Saved m" in hashweave(nightly)
    assert "already holds the model of this training" in hashweave(
        nightly.replace("from m", f"from {Path.cwd()}/m")
    )


@pytest.mark.parametrize("flag", ["--dim 8", "--top 5", "--batch-size 100"])
def test_a_flag_that_is_dropped_asks_for_another_training(hashweave, flag):
    write_log("log", 600, 0)
    command = "train log --out m --epochs 1 --resume --overwrite"
    for flags in (flag, ""):
        assert "Saved m" in hashweave(f"{command} {flags}")
        assert "already holds the model of this training" in hashweave(f"{command} {flags}")


def test_a_full_gpu_is_named(hashweave, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    write_log("log", 600, 0)
    monkeypatch.setattr("hashweave.training.trainer.Trainer.train_step", fail)
    assert "out of memory. Lower one of --batch-size" in hashweave("train log --out m", fails=True)


@pytest.mark.parametrize("resume", ["--resume", ""])
def test_a_night_that_was_killed_is_kept_and_does_not_block_the_next(hashweave, interrupt, resume):
    for seed in range(3):
        write_log(f"day-{seed}", 600, seed)
    hashweave("train day-0 --out m --epochs 1")
    hashweave("train day-1 --out unbroken --init-from m --epochs 2")
    nightly = f"--out m --init-from m --overwrite {resume} --epochs 2"
    interrupt(f"train day-1 {nightly}", 2)
    assert "Saved m" in hashweave(f"train day-2 {nightly}")
    (command,) = re.findall("`hashweave (.*)` finishes it", hashweave.notes)
    assert command == "train day-1 --out m/unfinished-1 --resume"
    hashweave(command)
    assert saved("m/unfinished-1")["weights_sha256"] == saved("unbroken")["weights_sha256"]


@pytest.mark.parametrize("network", ["dcn", "linear"])
def test_a_run_that_dies_on_the_held_out_rows_ends_bit_for_bit_alike(hashweave, monkeypatch, network):
    write_log("log", 9000, 0)
    command = f"{TRAIN} --model {network} --checkpoint-every 2"
    hashweave(f"{command} --out unbroken")
    with monkeypatch.context() as patch:
        patch.setattr("hashweave.training.resume.save_model", lambda *_: sys.exit(9))
        hashweave(f"{command} --out m", fails=True)
    hashweave(f"{command} --out m --resume")
    assert re.search("resuming after step [0-9]+ on the held-out rows", hashweave.notes)
    assert_same_run("m", "unbroken")


def test_a_new_parent_or_damaged_weights_call_for_a_new_training(hashweave):
    write_log("log", 600, 0)
    command = "train log --out m --init-from base --overwrite --resume --epochs 1"
    for seed in (0, 1):
        hashweave(f"train log --out base --epochs 1 --seed {seed} --overwrite")
        assert "Saved m" in hashweave(command)
    next(Path("m").glob("weights*")).write_bytes(b"")
    assert "Saved m" in hashweave(command)


def test_resume_replaces_no_model_that_came_later_and_reads_no_result(hashweave, interrupt):
    Path("in").mkdir()
    write_log("in/log", 600, 0)
    interrupt("train in --out in/m --epochs 2", 2)
    write_log("other", 600, 1)
    hashweave("train other --out n --epochs 1")
    shutil.copytree("n", "in/m", dirs_exist_ok=True)
    assert "which came after the checkpoint" in hashweave("train in --out in/m --resume", fails=True)
    hashweave("train in --out in/m --resume --overwrite")
    assert "resuming after step 2" in hashweave.notes


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "does not match its checksum"),
        (lambda data: data.replace(b'step\\": 2', b'step\\": 1'), "does not match its checksum"),
        (lambda data: data[:-40], "is damaged"),
        (lambda data: b"", "is damaged"),
        (
            lambda data: data.replace(b'"format_version": "2"', b'"format_version": "3"'),
            "has format version 3",
        ),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(hashweave, interrupt, damage, cause):
    write_log("log", 600, 0)
    interrupt(f"{TRAIN} --out m", 2)
    CHECKPOINT.write_bytes(damage(CHECKPOINT.read_bytes()))
    message = hashweave(f"{TRAIN} --out m --resume", fails=True)
    assert str(CHECKPOINT) in message
    assert cause in message
    hashweave(f"{TRAIN} --out m --overwrite")
    assert not CHECKPOINT.exists()


def test_one_training_at_a_time_writes_to_a_folder(hashweave):
    write_log("log", 600, 0)
    with locked(Path("a/m"), []):
        assert "another training is writing to a/m" in hashweave(f"{TRAIN} --out a/m", fails=True)
    assert not Path("a").exists()


@pytest.mark.parametrize("network", ["dcn", "linear"])
@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_each_format_resume(hashweave, version, network):
    """The fixtures must never be regenerated."""
    fixtures = ROOT / f"tests/fixtures/checkpoint-{version}"
    shutil.copytree(fixtures / network, "m")
    shutil.copy(fixtures.with_name("checkpoint-1") / "rows.csv", "rows.csv")
    hashweave("train rows.csv --out m --resume --device cpu")  # where the figures were made
    expected = json.loads((fixtures / "validation.json").read_text())[network]
    assert "resuming after step" in hashweave.notes
    with Path("m/learning-curve.csv").open() as file:
        losses = [float(row["logloss"]) for row in csv.DictReader(file)]
    # The steps that wrote version 1 visited all of a memory.
    assert losses == pytest.approx(expected, rel=1e-5 if network == "linear" else 3e-3)
