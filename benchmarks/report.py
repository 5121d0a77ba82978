"""Keeps the current results in one CSV, and makes the docs' tables from it."""

import csv
import re
from pathlib import Path

RESULTS = Path(__file__).with_name("results.csv")
PAGE = RESULTS.parent.parent / "docs" / "benchmarks.md"

Row = dict[str, str]


def read_results() -> list[Row]:
    if not RESULTS.exists():
        return []
    with RESULTS.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def replace_results(device: str, rows: list[Row]) -> None:
    rows = [row for row in read_results() if row["device"] != device] + rows
    with RESULTS.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["device"]))


def _cells(by_contender: dict[str, Row]) -> list[str]:
    passes = ("forward_ms", "step_ms")
    times = [" / ".join(f"{float(row[name]):.3g}" for name in passes) for row in by_contender.values()]
    baselines = [row for name, row in by_contender.items() if not name.startswith("hashweave")]
    ratios = [
        min(float(row[name]) for row in baselines) / float(by_contender["hashweave"][name]) for name in passes
    ]
    return [*times, " / ".join(f"{ratio:.1f}" for ratio in ratios)]


def make_table(rows: list[Row]) -> str:
    by_workload: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_workload.setdefault(row["workload"], {})[row["contender"]] = row
    header = ["Workload", *by_workload[rows[0]["workload"]], "Times faster than the best baseline"]
    lines = [header, ["---"] * len(header), *([name, *_cells(group)] for name, group in by_workload.items())]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{rows[0]['hardware']}; {rows[0]['versions']}.\n\n{table}"


def page_with_tables(page: str, results: list[Row]) -> str:
    for device in {row["device"] for row in results}:
        table = make_table([row for row in results if row["device"] == device])
        before, after = re.split(rf"(?s)(?<=<!-- {device} table -->\n).*?(?=<!-- end -->)", page, maxsplit=1)
        page = before + table + after
    return page


def remake_tables() -> None:
    PAGE.write_text(page_with_tables(PAGE.read_text(encoding="utf-8"), read_results()), encoding="utf-8")
