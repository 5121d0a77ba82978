"""Finds the files that paths, folders and patterns stand for, and opens them."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hashweave.data.lake_tables import live_files
from hashweave.data.names import some
from hashweave.errors import InputError

logger = logging.getLogger(__name__)

_RECORD_NAME = re.compile(
    r"_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|change_data|_MACOSX)"
    r"|\.(ipynb_checkpoints|Trash.*|.*staging.*)"
)
_NOT_DATA = re.compile(
    r"^(readme|license|licence|notice|thumbs\.db$|desktop\.ini$)"
    r"|^(model\.json|learning-curve\.csv|sweep\.csv)$|\.(safetensors|onnx|pt2)$"  # our own results
    r"|\.(md|rst|html|pdf|png|jpg|svg|py|ipynb|sh|yaml|yml|toml|crc|md5|sha256|tmp|bak|partial|_copying_|inprogress|crdownload)$"
)


def _in_counting_order(path: Path) -> list[Any]:
    """day_2 comes before day_10, since the last rows are taken for the latest."""
    parts = re.split(r"([0-9]+)", str(path))
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)]


def _raise(error: OSError) -> None:
    raise error


def _is_record_folder(name: str) -> bool:
    """Spark and Hadoop keep their own records under such names."""
    return name[0] == "." or (name[0] == "_" and "=" not in name)


def _data_among(paths: Sequence[Path], origin: Path) -> list[Path]:
    found: list[Path] = []
    others: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += [] if _is_record_folder(path.name) else [path]
        elif path.stat().st_size and not path.name.startswith("."):
            is_data = not path.name.startswith(("_", "~$")) and not _NOT_DATA.search(path.name.lower())
            (found if is_data else others).append(path)
    if others:
        logger.info(f"{origin}: passing over {some(sorted(path.name for path in others), 5)}")
    if not found:
        raise InputError(f"{origin} holds no data files")
    return sorted(found, key=_in_counting_order)


def _files_in(folder: Path) -> list[Path]:
    paths, entered = [], set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        entered.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in folders
            if not _is_record_folder(name) and Path(parent, name).resolve() not in entered
        ]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return _data_among(paths, folder)


def _matches(pattern: Path) -> list[Path]:
    spelled_out = set(pattern.parts)
    matches = [
        path
        for path in map(Path, glob.glob(str(pattern), recursive=True))
        if not any(map(_is_record_folder, set(path.parent.parts) - spelled_out))
    ]
    if "**" in str(pattern):  # which matches folders and their files too
        matches = [path for path in matches if not path.is_dir()]
    if not matches:
        raise InputError(
            f"{pattern} {'matches no file' if re.search(r'[*?[]', str(pattern)) else 'does not exist'}"
        )
    return _data_among(matches, pattern)


def _without_records(paths: Sequence[Path]) -> list[Path]:
    """The shell turns logs/* into paths, Spark's own among them. Any that stand alone are meant."""
    shared = set.intersection(*(set(path.parts) for path in paths)) if paths else set()
    records = [path for path in paths if any(map(_RECORD_NAME.fullmatch, set(path.parts) - shared))]
    if records:
        logger.info(f"passing over {some(map(str, records), 5)}")
    return [path for path in paths if path not in records] if records else list(paths)


def find_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for given in _without_records(paths):
        for path in [given] if given.exists() else _matches(given):
            if not path.is_dir() and not path.is_file():
                raise InputError(f"{path} is not a regular file, and must be read twice")
            files += _files_in(path) if path.is_dir() else [path]
    is_one_file = len(paths) == 1 and paths[0].is_file()
    return files if is_one_file else live_files(files)
