"""Measures how fast `train` reads each format, and how its peak memory grows with the rows."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from command import SOURCE, train_command

from hashweave.config import configure
from hashweave.data.dataset import Dataset
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC
from hashweave.data.prefetch import prefetch_map
from hashweave.data.synthetic import write_click_log
from hashweave.training.job import Job, open_datasets, read_splits

ROWS, REPEATS = 1_000_000, 3


def write_forms(folder: Path) -> dict[str, Path]:
    forms = {
        name: folder / name for name in ("log.tsv", "log.tsv.gz", "log.tsv.zst", "log.parquet", "log.jsonl")
    }
    write_click_log(forms["log.tsv"], ROWS, seed=0)
    for name in ("log.tsv.gz", "log.tsv.zst"):
        with pa.output_stream(forms[name]) as file:
            file.write(forms["log.tsv"].read_bytes())
    table = pyarrow.csv.read_csv(
        forms["log.tsv"],
        pyarrow.csv.ReadOptions(column_names=["label", *CRITEO_NUMERIC, *CRITEO_CATEGORICAL]),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_CATEGORICAL, pa.string())),
    )
    pyarrow.parquet.write_table(table, forms["log.parquet"])
    with forms["log.jsonl"].open("w") as lines:
        for batch in table.to_batches():
            lines.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())
    return forms


def rows_per_second(path: Path) -> float:
    """All that `train` does before it builds a model: the schema, the parsing, the cache and the split."""
    job = Job([path], None, configure({}), torch.device("cpu"))
    start = time.perf_counter()
    with read_splits(job, *open_datasets(job)) as data:
        seconds = time.perf_counter() - start
        if data.training.count + data.validation.count != ROWS:
            sys.exit(f"rows of {path.name} were lost, so no time is recorded")
    return ROWS / seconds


def reading() -> Iterator[dict[str, str]]:
    all_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        forms = write_forms(Path(folder))
        for threads in sorted({1, all_threads}):
            torch.set_num_threads(threads)
            row = {"Threads": str(threads)}
            for name, path in forms.items():
                speeds = [rows_per_second(path) for _ in range(1 + REPEATS)][1:]
                row[name.removeprefix("log")] = f"{round(statistics.median(speeds), -3):,.0f}"
            yield row


def _parse_by_hashweave(path: Path) -> int:
    (table,) = Dataset([path], configure({}).data).tables
    return sum(len(chunk.lines) for chunk in prefetch_map(table.read(table.require(table.columns))))


def _parse_by_duckdb(path: Path) -> int:
    import duckdb

    settings = {"threads": torch.get_num_threads(), "autoinstall_known_extensions": False}
    with duckdb.connect(config=settings) as database:
        return len(database.read_json(str(path)).to_arrow_table())


def _parsed_per_second(parse: Callable[[Path], int], path: Path) -> float:
    start = time.perf_counter()
    if parse(path) != ROWS:
        sys.exit(f"rows of {path.name} were lost, so no time is recorded")
    return ROWS / (time.perf_counter() - start)


def json_lines() -> Iterator[dict[str, str]]:
    """Rows a second from JSON Lines to Arrow's columns, beside DuckDB, and through all of `reading`."""
    measures: dict[str, Callable[[Path], float]] = {
        "DuckDB": lambda path: _parsed_per_second(_parse_by_duckdb, path),
        "hashweave": lambda path: _parsed_per_second(_parse_by_hashweave, path),
        "With schema, hashing and cache": rows_per_second,
    }
    all_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = write_forms(Path(folder))["log.jsonl"]
        for threads in sorted({1, all_threads}):
            torch.set_num_threads(threads)
            # In turns, so that a change in the machine's load meets all alike.
            rounds = [{name: measure(path) for name, measure in measures.items()} for _ in range(1 + REPEATS)]
            speeds = {name: statistics.median(each[name] for each in rounds[1:]) for name in measures}
            yield {"Threads": str(threads)} | {name: f"{round(speeds[name], -3):,.0f}" for name in speeds}


def _peak_bytes(log: Path) -> int:
    """Linux's count of the process's own pages, which leaves out mapped files."""
    command, peak = (
        train_command(log, log.with_name("model"), "--budget 2MB --epochs 1 --single-model --device cpu"),
        0,
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=SOURCE) as child:
        while child.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.02)
    if child.returncode:
        sys.exit(f"train failed on {log}")
    return peak


def memory() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        for rows in (ROWS, 10 * ROWS):
            write_click_log(log := Path(folder, "log.tsv"), rows, seed=0)
            yield {"Rows": f"{rows:,}", "Peak, MB": f"{_peak_bytes(log) / 1e6:.0f}"}
