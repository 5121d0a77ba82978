"""Which files count in a folder that has a log: a Delta, Iceberg or Hudi table, or a Spark stream's."""

import json
import logging
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from hashweave.errors import InputError

logger = logging.getLogger(__name__)

_DELTA_LOG, _STREAM_LOG = "_delta_log", "_spark_metadata"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_REMEDY = "Write its rows to a folder of plain Parquet files"


def _whole_path(path: Path) -> Path:
    """Through any link to a folder. A file that is a link belongs where it stands."""
    return path.parent.resolve() / path.name


def _streamed_names(log: Path) -> set[str]:
    """Of the files that a stream has committed. Each batch's record is a version, and then JSON Lines."""
    records = (path for path in log.iterdir() if re.fullmatch(r"\d+(\.compact)?", path.name))
    try:
        files = (
            json.loads(line)["path"]
            for path in records
            for line in path.read_bytes().splitlines()[1:]
            if line
        )
        return {urllib.parse.unquote(file.rpartition("/")[2]) for file in files}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{log} is no log of a Spark stream that hashweave can read: {error}") from error


def _last_checkpoint(log: Path) -> tuple[int, list[Path]]:
    """Its version and its parts, or -1 and none."""
    parts = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, os.listdir(log))):
        parts[int(match[1]), int(match[2] or 1)].append(log / match[0])
    whole = [(version, paths) for (version, count), paths in parts.items() if len(paths) == count]
    return max(whole, default=(-1, []))


def _actions(log: Path) -> Iterator[dict[str, Any]]:
    version, parts = _last_checkpoint(log)
    for part in parts:
        names = set(pyarrow.parquet.read_schema(part).names) & {"add", "metaData", "sidecar"}
        yield from pyarrow.parquet.read_table(part, columns=sorted(names), partitioning=None).to_pylist()
    commits = sorted(int(match[1]) for match in map(_COMMIT.fullmatch, os.listdir(log)) if match)
    for expected, commit in enumerate((commit for commit in commits if commit > version), version + 1):
        if commit != expected:
            raise ValueError(f"commit {expected} is missing")
        actions = [
            json.loads(line) for line in (log / f"{commit:020}.json").read_bytes().splitlines() if line
        ]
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
    if (folder / "data").is_dir() and any((folder / "metadata").glob("*.metadata.json*")):
        raise InputError(f"{folder} is an Iceberg table, which hashweave does not read. {_REMEDY}")


def live_files(files: Sequence[Path]) -> list[Path]:
    """Without those that a folder's log has removed, or has never had."""
    whole_paths = list(map(_whole_path, files))
    stale: set[Path] = set()
    for folder in sorted({folder for path in whole_paths for folder in path.parents}):
        _refuse_other_tables(folder)
        if (folder / _DELTA_LOG).is_dir():
            others = {path for path in whole_paths if path.is_relative_to(folder)} - _delta_files(folder)
        elif (folder / _STREAM_LOG).is_dir():
            names = _streamed_names(folder / _STREAM_LOG)
            others = {path for path in whole_paths if path.is_relative_to(folder) and path.name not in names}
        else:
            continue
        if others:
            logger.info(
                f"{folder}: passing over {len(others):,} files that are not live in its Delta or Spark log"
            )
        stale |= others
    if files and stale.issuperset(whole_paths):
        raise InputError(
            "the files lie in a Delta table or a Spark stream, whose log has none of them as live"
        )
    return [path for path, whole in zip(files, whole_paths, strict=True) if whole not in stale]
