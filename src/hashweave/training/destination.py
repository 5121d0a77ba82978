"""The folder that a training writes to."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import lock_descriptor

from hashweave.errors import InputError
from hashweave.serving.atomic import check_writable, remove_partials
from hashweave.serving.folder import CHECKPOINT, DESCRIPTION
from hashweave.training import curves

_OWN_FILES = (CHECKPOINT, DESCRIPTION, "weights-*.safetensors", *curves.NAMES)
_LOCK = ".hashweave.lock"  # hidden, so that it is no input where the folder lies among the inputs
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# The last holder removes the file, and a new folder with it. A newcomer may see these, and tries again.
_REMOVED_MEANWHILE = (errno.EEXIST, errno.ENOENT, errno.ESTALE)
_MAX_ATTEMPTS = 100


def _try_lock(descriptor: int) -> bool:
    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        # A file that only marked the folder as taken would shut out the run after a killed one.
        return True


def _open_locked(path: Path) -> int:
    """Return a descriptor that holds the lock of the file at `path`, which is made if need be."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            with contextlib.ExitStack() as on_failure:
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                on_failure.callback(os.close, descriptor)
                if not _try_lock(descriptor):
                    raise InputError(f"another training is writing to {path.parent}")
                # FileLock asks only whether the file has a name, and NFS renames a removed file that is open.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    on_failure.pop_all()
                    return descriptor
        except OSError as error:
            if error.errno not in _REMOVED_MEANWHILE:
                raise
    raise InputError(f"cannot lock {path}: it vanishes as soon as it is made")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """NFS shares the lock of a file between hosts, but not a folder's. It ends however the process does."""
    path = folder / _LOCK
    descriptor = _open_locked(path)
    try:
        with contextlib.suppress(OSError):  # whoever may write to the folder may take over from a killed run
            path.chmod(folder.stat().st_mode & 0o666)
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()  # while it is held, or it could be the next holder's
        os.close(descriptor)
        if os.name == "nt":  # Windows removes no file that is open, here or in the next holder
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other trainings out, clears a killed one's partial files, and leaves no new empty folder."""
    check_writable(folder, "save a model")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with _locked(folder):
            remove_partials(folder, _OWN_FILES)
            yield
    finally:
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()
