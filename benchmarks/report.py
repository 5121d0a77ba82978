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


def table_of(row: Row) -> str:
    return f"{row['device']} {row['suite']}"


def replace_results(rows: list[Row]) -> None:
    rows = [row for row in read_results() if table_of(row) != table_of(rows[0])] + rows
    with RESULTS.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=table_of))


def _cells(by_contender: dict[str, Row]) -> list[str]:
    passes = [name for name in ("forward_ms", "step_ms") if by_contender["hashweave"][name]]
    times = [
        " / ".join(f"{float(row[name]):.3g}" for name in passes)
        + (f" ({float(row['share_of_copy']):.0%})" if row["share_of_copy"] else "")
        for row in by_contender.values()
    ]
    baselines = [row for name, row in by_contender.items() if not name.startswith("hashweave")]
    if not baselines:
        return times
    ratios = [
        min(float(row[name]) for row in baselines) / float(by_contender["hashweave"][name]) for name in passes
    ]
    return [*times, " / ".join(f"{ratio:.1f}" for ratio in ratios)]


def make_table(rows: list[Row]) -> str:
    by_workload: dict[str, dict[str, Row]] = {}
    for row in rows:
        by_workload.setdefault(row["workload"], {})[row["contender"]] = row
    body = [[name, *_cells(group)] for name, group in by_workload.items()]
    header = ["Workload", *by_workload[rows[0]["workload"]], "Times faster than the best baseline"][
        : len(body[0])
    ]
    lines = [header, ["---"] * len(header), *body]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{rows[0]['hardware']}; {rows[0]['versions']}.\n\n{table}"


def page_with_tables(page: str, results: list[Row]) -> str:
    for name in set(map(table_of, results)):
        table = make_table([row for row in results if table_of(row) == name])
        before, after = re.split(rf"(?s)(?<=<!-- {name} table -->\n).*?(?=<!-- end -->)", page, maxsplit=1)
        page = before + table + after
    return page


def remake_tables() -> None:
    PAGE.write_text(page_with_tables(PAGE.read_text(encoding="utf-8"), read_results()), encoding="utf-8")
