"""Keeps the current results, and makes the docs' tables from them."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import step_tables

RESULTS = Path(__file__).with_name("results.csv")
FIGURES = RESULTS.with_name("figures.json")  # the tables that are not of a forward and a step
PAGES = [RESULTS.parent.parent / "docs" / name for name in ("benchmarks.md", "production.md")]
TABLE = re.compile(r"<!-- ([^\n]*) table -->\n.*?<!-- end -->", re.DOTALL)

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


def read_figures() -> dict[str, Any]:
    return json.loads(FIGURES.read_text(encoding="utf-8")) if FIGURES.exists() else {}


def replace_figures(name: str, measured: Iterable[Row], machine: Row) -> None:
    rows = []
    for row in measured:
        print(*row.values(), sep="\t", flush=True)
        rows.append(row)
    figures = read_figures() | {name: machine | {"rows": rows}}
    FIGURES.write_text(json.dumps(dict(sorted(figures.items())), indent=1) + "\n", encoding="utf-8")


def markdown(rows: list[Row]) -> str:
    header = list(max(rows, key=len))
    lines = [header, ["---"] * len(header), *([row.get(name, "") for name in header] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _with_machine(machine: Row, rows: list[Row]) -> str:
    return f"{machine['hardware']}; {machine['versions']}.\n\n{markdown(rows)}"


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
    header = ["Workload", *by_workload[rows[0]["workload"]], "Times faster than the best baseline"]
    body = [dict(zip(header, [name, *_cells(group)], strict=False)) for name, group in by_workload.items()]
    return _with_machine(rows[0], body)


def all_tables() -> dict[str, str]:
    results = read_results()
    figures = read_figures()
    tables = {
        name: make_table([row for row in results if table_of(row) == name]) for name in map(table_of, results)
    }
    for name, stored in figures.items():
        arrange = step_tables.ARRANGEMENTS.get(name.split()[-1], list)
        tables[name] = _with_machine(stored, arrange(stored["rows"]))
    return tables


def page_with_tables(page: str) -> str:
    tables = all_tables()
    return TABLE.sub(lambda found: f"<!-- {found[1]} table -->\n{tables[found[1]]}<!-- end -->", page)


def remake_tables() -> None:
    for page in PAGES:
        page.write_text(page_with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
