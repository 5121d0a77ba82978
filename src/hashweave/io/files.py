"""Writing safely: files that appear whole or not at all, in folders that one process writes at a time."""

import contextlib
import csv
import errno
import io
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from hashweave.errors import InputError, setting

logger = logging.getLogger(__name__)

_LOCK = ".hashweave.lock"  # hidden, so that it is no input where the folder lies among the inputs


def check_writable(folder: Path, task: str) -> None:
    if not isinstance(folder, Path):  # only a write tells what a store allows
        try:
            (folder / _LOCK).open("wb").close()
            (folder / _LOCK).unlink()
        except OSError as error:
            hint = "Check the bucket and the credentials"
            raise InputError(f"cannot {task} in {folder}. {hint}: {error}") from None
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot {task} in {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot {task} in {folder}: {nearest} is not writable")


def check_outputs(folder: Path, names: Iterable[str], overwrite: bool, inputs: Sequence[Path]) -> None:
    """Raise unless files of these names may be written."""
    check_writable(folder, "write")
    for path in (folder / name for name in names):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not overwrite and (path.exists() or os.path.islink(str(path))):
            hint = f"Choose another folder, or pass {setting('overwrite', True)}"
            raise InputError(f"{path} already exists. {hint}")
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"{path} would replace one of the inputs. Choose another folder")


@contextlib.contextmanager
def locked(folder: Path, patterns: Iterable[str]) -> Iterator[None]:
    """Keep other writers out, and clear what a killed one left of these files. Leave no new empty folder."""
    check_writable(folder, "save a model")
    if not isinstance(folder, Path):  # an object store has no lock
        yield
        return
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Whoever may write to the folder may take over from a killed run.
    lock = filelock.FileLock(folder / _LOCK, blocking=False, mode=folder.stat().st_mode & 0o666)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another training is writing to {folder}") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # a file system without locks
            raise
    try:
        for pattern in patterns:
            for path in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.partial"):
                path.unlink()
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()  # while it is held, or it could be the next holder's
        lock.release()
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and take its place only once all is on the disk, or in the store."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    is_local = isinstance(path, Path)
    try:
        with partial.open("xb") as file:
            if is_local and path.exists():
                shutil.copymode(path, partial)
            yield file
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder, and no store
        folder = os.open(str(path.parent), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def write_plot(path: Path, draw: Callable[[Any], None]) -> None:
    """Save the matplotlib Figure that `draw` fills."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        path.unlink(missing_ok=True)  # it would show an earlier run
        logger.warning(f"{path} is not drawn: {error}")
        return
    figure = Figure(layout="constrained")
    draw(figure)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
