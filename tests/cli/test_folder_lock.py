"""One training at a time writes to a folder, and its lock leaves nothing behind."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest

from hashweave.errors import InputError
from hashweave.io.files import locked
from tests.cli.support import saved, write_log

fcntl = pytest.importorskip("fcntl")
TRAIN = "train logs --epochs 1 --device cpu --out"


def claimed(folder):
    return locked(folder, [])


def assert_taken(folder):
    with pytest.raises(InputError, match="another training is writing"), claimed(folder):
        pass


def test_the_lock_is_on_a_writable_file_as_nfs_needs(tmp_path, monkeypatch):
    flock = fcntl.flock

    def flock_between_hosts(descriptor, operation):
        assert stat.S_ISREG(os.fstat(descriptor).st_mode)
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock_between_hosts)
    with claimed(tmp_path / "a/m"):
        assert_taken(tmp_path / "a/m")
        assert_taken(tmp_path / "a/m")  # a refused training leaves the holder's lock alone
    assert not list(tmp_path.iterdir())


def test_a_holder_that_leaves_between_open_and_lock_lets_in_only_one(tmp_path, monkeypatch):
    folder = tmp_path / "m"
    first = claimed(folder)
    third = claimed(folder)
    flock = fcntl.flock

    def flock_after_the_first_has_left(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        first.__exit__(None, None, None)
        third.__enter__()
        flock(descriptor, operation)

    first.__enter__()
    monkeypatch.setattr(fcntl, "flock", flock_after_the_first_has_left)
    assert_taken(folder)
    third.__exit__(None, None, None)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_run_leaves_no_lock_and_no_input(hashweave):
    Path("logs").mkdir()
    write_log("logs/a.csv", 600, 0)
    child = os.fork()
    if not child:
        try:
            with claimed(Path("logs/m")):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(os.listdir("logs/m")) == 1
    hashweave(f"{TRAIN} logs/m")
    assert not list(Path("logs/m").glob(".*"))
    hashweave(f"{TRAIN.replace('logs', 'logs/a.csv')} outside")
    assert saved("logs/m")["weights_sha256"] == saved("outside")["weights_sha256"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_a_model(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with claimed(tmp_path):
        (tmp_path / "model.json").touch()
    assert os.listdir(tmp_path) == ["model.json"]
