"""Finds the data files that paths, folders and patterns stand for.

Where a folder has a log, as a Delta table or a Spark stream does, only its live files count.
"""

import fnmatch
import json
import logging
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from hashweave.data.names import some
from hashweave.data.sources.pipe import STANDARD_INPUT
from hashweave.errors import InputError

logger = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?[]")
_RECORD_NAME = re.compile(
    r"_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|change_data|_MACOSX)"
    r"|\.(ipynb_checkpoints|Trash.*|.*staging.*)"
)
_NOT_DATA = re.compile(
    r"^(_|~\$|readme|license|licence|notice|thumbs\.db$|desktop\.ini$)"
    r"|^(model\.json|learning-curve\.csv|sweep\.csv)$|\.(safetensors|onnx|pt2)$"  # our own results
    r"|\.(md|rst|html|pdf|png|jpg|svg|py|ipynb|sh|yaml|yml|toml|crc|md5|sha256|tmp|bak|partial|_copying_|inprogress|crdownload)$"
)

_DELTA_LOG = "_delta_log"
_STREAM_LOG = "_spark_metadata"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_REMEDY = "Write its rows to a folder of plain Parquet files"


def _in_counting_order(path: Path) -> list[Any]:
    """Return a key that puts day_2 before day_10, since the last rows are taken for the latest."""
    parts = re.split(r"([0-9]+)", str(path))
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)]


def _children(path: Path) -> list[Path]:
    """List a folder, without what is hidden and the folders in which Spark and Hadoop keep their records."""
    children = sorted(path.iterdir() if path.is_dir() else (), key=_in_counting_order)
    visible = (child for child in children if not child.name.startswith("."))
    return [child for child in visible if child.name[0] != "_" or "=" in child.name or not child.is_dir()]


def _tree(path: Path, entered: set[Path]) -> Iterator[Path]:
    """Yield a path and all below it. No folder is entered twice, wherever links lead."""
    yield path
    if path.is_dir() and path.resolve() not in entered:
        entered.add(path.resolve())
        for child in _children(path):
            yield from _tree(child, entered)


def _glob(pattern: Path) -> list[Path]:
    folders = _glob(pattern.parent) if _WILDCARD.search("".join(pattern.parent.parts)) else [pattern.parent]
    if pattern.name == "**":
        return [path for folder in folders for path in _tree(folder, set()) if path.exists()]
    if not _WILDCARD.search(pattern.name):
        return [folder / pattern.name for folder in folders if (folder / pattern.name).exists()]
    children = (path for folder in folders for path in _children(folder))
    return [path for path in children if fnmatch.fnmatch(path.name, pattern.name)]


def _data_among(paths: Iterable[Path], origin: Path) -> list[Path]:
    filled = [path for path in paths if path.is_dir() or path.stat().st_size]
    others = {path for path in filled if _NOT_DATA.search(path.name.lower()) and not path.is_dir()}
    found = [path for path in filled if path not in others]
    if others:
        logger.info(f"{origin}: passing over {some(sorted(path.name for path in others), 5)}")
    if not found:
        raise InputError(f"{origin} holds no data files")
    return sorted(found, key=_in_counting_order)


def _matches(pattern: Path) -> list[Path]:
    # ** matches folders, and their files too.
    matches = [path for path in _glob(pattern) if "**" not in str(pattern) or not path.is_dir()]
    if not matches:
        problem = "matches no file" if _WILDCARD.search(str(pattern)) else "does not exist"
        raise InputError(f"{pattern} {problem}")
    return _data_among(matches, pattern)


def _without_records(paths: Sequence[Path]) -> list[Path]:
    """Leave out Spark's records, which the shell finds for logs/*. Any that stand alone are meant."""
    shared = set.intersection(*(set(path.parts) for path in paths)) if paths else set()
    records = [path for path in paths if any(map(_RECORD_NAME.fullmatch, set(path.parts) - shared))]
    if records:
        logger.info(f"passing over {some(map(str, records), 5)}")
    return [path for path in paths if path not in records]


def _whole_path(path: Path) -> Path:
    """Resolve any link to a folder. A file that is a link belongs where it stands."""
    return path.parent.resolve() / path.name


def _streamed_names(log: Path) -> set[str]:
    """Return the names that a stream has committed. A batch's record is a version, and then JSON Lines."""
    records = (path for path in log.iterdir() if re.fullmatch(r"\d+(\.compact)?", path.name))
    lines = (line for path in records for line in path.read_bytes().splitlines()[1:] if line)
    try:
        return {urllib.parse.unquote(json.loads(line)["path"].rpartition("/")[2]) for line in lines}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{log} is no log of a Spark stream that hashweave can read: {error}") from error


def _actions(log: Path) -> Iterator[dict[str, Any]]:
    """Yield those of a Delta log's last whole checkpoint, and then those of each later commit."""
    names = [path.name for path in log.iterdir()]
    checkpoints = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        checkpoints[int(match[1]), int(match[2] or 1)].append(log / match[0])
    whole = [(version, parts) for (version, count), parts in checkpoints.items() if len(parts) == count]
    version, parts = max(whole, default=(-1, []))
    for part in parts:
        with part.open("rb") as file:
            yield from pyarrow.parquet.ParquetFile(file).read(["add", "metaData", "sidecar"]).to_pylist()
    commits = sorted(int(match[1]) for match in map(_COMMIT.fullmatch, names) if match)
    for expected, commit in enumerate((commit for commit in commits if commit > version), version + 1):
        if commit != expected:
            raise ValueError(f"commit {expected} is missing")
        actions = map(json.loads, filter(None, (log / f"{commit:020}.json").read_bytes().splitlines()))
        yield from sorted(actions, key=lambda action: "add" in action)  # a commit may remove and add one path


def _delta_files(root: Path) -> set[Path]:
    added: dict[str, dict[str, Any]] = {}
    about: dict[str, Any] = {}
    try:
        for action in _actions(root / _DELTA_LOG):
            if action.get("sidecar"):
                raise ValueError("its checkpoint has sidecar files")
            about = action.get("metaData") or about
            if action.get("remove"):
                added.pop(urllib.parse.unquote(action["remove"]["path"]), None)
            if action.get("add"):
                added[urllib.parse.unquote(action["add"]["path"])] = action["add"]
        if any(action.get("deletionVector") for action in added.values()):
            raise ValueError("it has deletion vectors")
        if dict(about["configuration"] or {}).get("delta.columnMapping.mode", "none") != "none":
            raise ValueError("it maps its columns' names")
        for path in added:
            if not (root / path).is_file():
                raise ValueError(f"its file {path} is not there")
            if path.count("=") < len(about["partitionColumns"]):
                raise ValueError("its folders are not named for their partitions")
    except (KeyError, TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{root} is a Delta table that hashweave cannot read: {error}. {_REMEDY}") from error
    return {_whole_path(root / path) for path in added}


def _refuse_other_tables(folder: Path) -> None:
    if (folder / ".hoodie").is_dir():
        raise InputError(f"{folder} is a Hudi table, which hashweave does not read. {_REMEDY}")
    metadata = _children(folder / "metadata") if (folder / "data").is_dir() else []
    if any(".metadata.json" in path.name for path in metadata):
        raise InputError(f"{folder} is an Iceberg table, which hashweave does not read. {_REMEDY}")


def _live_files(files: Sequence[Path]) -> list[Path]:
    """Leave out the files that a folder's log has removed, or has never had."""
    whole_paths = list(map(_whole_path, files))
    stale: set[Path] = set()
    for folder in sorted({folder for path in whole_paths for folder in path.parents}, key=str):
        _refuse_other_tables(folder)
        if (folder / _DELTA_LOG).is_dir():
            others = {path for path in whole_paths if folder in path.parents} - _delta_files(folder)
        elif (folder / _STREAM_LOG).is_dir():
            names = _streamed_names(folder / _STREAM_LOG)
            others = {path for path in whole_paths if folder in path.parents and path.name not in names}
        else:
            continue
        if others:
            logger.info(f"{folder}: passing over {len(others):,} files that are not live in its log")
        stale |= others
    if files and stale.issuperset(whole_paths):
        raise InputError("the files lie in a Delta table or a Spark stream, whose log has none as live")
    return [path for path, whole in zip(files, whole_paths, strict=True) if whole not in stale]


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Return the data files that these paths, folders and patterns stand for, in the order of reading."""
    files = []
    for given in _without_records(paths):
        for path in [given] if given.exists() or given == STANDARD_INPUT else _matches(given):
            if path.is_dir():
                files += _data_among((below for below in _tree(path, set()) if not below.is_dir()), path)
            elif path.is_file():
                files.append(path)
            else:
                raise InputError(f"{path} is not a regular file, and must be read twice. Save it as one")
    return files if len(paths) == 1 and paths[0].is_file() else _live_files(files)
