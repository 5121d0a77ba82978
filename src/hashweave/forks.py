"""Keeps a forked process off OpenMP's threads, which it does not inherit and would wait for for ever.

Only modules that are about to work on those threads import this one, so `import hashweave` changes nothing.
"""

import os
import sys
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among Linux's flags of a process
_FLAGS_FIELD = 6  # of /proc/self/stat, counted from the end of the command's name


def _forked_before_import() -> bool:
    stat = Path("/proc/self/stat")
    if sys.platform != "linux" or not stat.exists():
        return False
    fields = stat.read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)


# Servers written in C, such as uWSGI, fork without running Python's hooks. The process id still tells.
_unforked_pid = None if _forked_before_import() else os.getpid()


def limit_threads_if_forked() -> None:
    """Set torch to one thread in a forked process, as its DataLoader does in a worker."""
    if os.getpid() != _unforked_pid and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limit_threads_if_forked)
