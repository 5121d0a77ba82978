"""The project's targets, each beside the stored result that meets or misses it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import step_tables

Row = dict[str, str]
Pair = tuple[float, float]  # a forward, and a step


class Line(NamedTuple):
    what: str
    ours: tuple[float, ...]
    baseline: str
    bounds: tuple[float, ...]
    is_least: bool = False  # or else the bounds are the most that is allowed
    floor: str = ""


def _shown(numbers: tuple[float, ...]) -> str:
    return " / ".join(f"{number:,.0f}" if number >= 1000 else f"{number:.3g}" for number in numbers)


class _Stored:
    def __init__(self, results: list[Row], figures: dict[str, Any]) -> None:
        self.results, self._figures = results, figures

    def of(self, table: str, workload: str) -> dict[str, Pair]:
        return {
            row["contender"]: (float(row["forward_ms"] or "nan"), float(row["step_ms"]))
            for row in self.results
            if (f"{row['device']} {row['suite']}", row["workload"]) == (table, workload)
        }

    def duel(self, table: str, workload: str) -> tuple[Pair, Pair]:
        """Ours, and the best of the others."""
        times = self.of(table, workload)
        forwards, steps = zip(*(own for name, own in times.items() if "hashweave" not in name), strict=True)
        return times["hashweave"], (min(forwards), min(steps))

    def rows(self, table: str) -> list[Row]:
        return self._figures[table]["rows"]


def _embedding_steps(stored: _Stored) -> Iterator[Line]:
    gpu_bounds = ((2.5, 2.2, 1.8), (1.5, 1.5, 1.5), (1.5, 1.5, 1.1), (1.3, 1.1, 1.0), (1.4, 1.1, 1.0))
    on_gpu = step_tables.by_workload(stored.rows("cuda embedding-step"))
    for (name, times), bounds in zip(on_gpu.items(), gpu_bounds, strict=True):
        what = f"GPU embedding step, {name}: times FBGEMM's speed"
        yield Line(what, times.speedups(), f"{times.rival():.3g} ms", bounds, True)
    on_cpu = step_tables.by_workload(stored.rows("cpu embedding-step"))
    for name, times in on_cpu.items():
        what = f"CPU embedding step, {name}: times faster at 1/100 and 1/10"
        yield Line(what, times.speedups()[1:], f"{times.rival():.3g} ms", (1.5, 1.0), True)
    for device, workloads, contender in (
        ("GPU", on_gpu, step_tables.ORDINARY),
        ("CPU", on_cpu, step_tables.ORDINARY),
        ("GPU", on_gpu, step_tables.ADAM),
    ):
        worst = max(max(times.slowdowns(contender)) for times in workloads.values())
        yield Line(
            f"{device} step, {contender}: times the fused row-wise step, at worst", (worst,), "", (1.3,)
        )


def _gpu_kernels(stored: _Stored) -> Iterator[Line]:
    for name, bounds, floor in (
        ("wide", (0.4, 1.0), "0.27 / 0.56"),
        ("small", (0.012, 0.045), ""),
        ("multi-hot", (0.06, 0.3), ""),
    ):
        ours, rival = stored.duel("cuda bags", name)
        yield Line(f"GPU bags, {name}, ms", ours, _shown(rival), bounds, floor=floor)
        ordered = stored.of("cuda bags", name)["hashweave, deterministic"]
        yield Line("The same, deterministic, with the backward", ordered[1:], "", (2.5 * bounds[1],))
    for name, bounds in (("131,072", (0.1, 0.3)), ("8,192", (0.1,))):
        ours, rival = (
            (own[0], own[1] - own[0])[-len(bounds) :]
            for own in stored.duel("cuda embeddings", f"bf16, {name} ids")
        )
        yield Line(
            f"GPU `Embedding`, {name} ids: {'forward / ' * (len(bounds) - 1)}backward, ms",
            ours,
            _shown(rival),
            bounds,
        )
    for name, bound in (("1 output", 0.2), ("64 outputs", 0.55)):
        ours, rival = stored.duel("cuda index-linear", name)
        yield Line(f"GPU `IndexLinear`, {name}: step, ms", ours[1:], _shown(rival[1:]), (bound,))
    for name, bounds in (("8,192, 4096 x 4096", (1.08, 1.15)), ("16, 8192 x 8192", (0.62,))):
        ours, rival = (own[: len(bounds)] for own in stored.duel("cuda linear", f"bf16, batch {name}"))
        ratios = tuple(own / other for own, other in zip(ours, rival, strict=True))
        yield Line(f"GPU `HashedLinear`, batch {name}: times dense", ratios, f"{_shown(rival)} ms", bounds)
    sizes = ("16, 8192 x 8192", "128, 8192 x 8192", "1,024, 4096 x 4096")
    duels = [stored.duel("cuda linear", f"bf16, batch {name}") for name in sizes]
    yield Line(
        "GPU `HashedLinear` with its backward, batch 16 / 128 / 1,024: times dense",
        tuple(ours[1] / rival[1] for ours, rival in duels),
        f"{_shown(tuple(rival[1] for _, rival in duels))} ms",
        (1.15,) * len(sizes),
    )
    ours, rival = stored.duel("cuda interaction", "batch 65,536, 27 x 128")
    yield Line("GPU `DotInteraction`, ms", ours, _shown(rival), (0.2, 0.65), floor="0.17 / 0.50")
    ours, rival = stored.duel("cuda linear-relu", "batch 65,536, 1024 x 1024")
    yield Line("GPU `LinearReLU`: step, ms", ours[1:], _shown(rival[1:]), rival[1:])
    for name, is_lamb, bound in (("optimizers but LAMB", False, 85), ("LAMB", True, 75)):
        shares = [
            100 * float(row["share_of_copy"])
            for row in stored.results
            if row["share_of_copy"] and row["workload"].startswith("Lamb") == is_lamb
        ]
        yield Line(f"GPU {name}: least % of a copy's bandwidth", (min(shares),), "", (bound,), True, "100")


def _training(stored: _Stored) -> Iterator[Line]:
    big, *others = stored.rows("cuda step")
    ours = float(big["hashweave"])
    rival = big["FBGEMM under torch's best"]
    yield Line("GPU step of DLRM, big, ms", (ours,), rival, (3.0,), floor=big["Its matmuls alone"])
    yield Line("The same: times FBGEMM's speed", (float(rival) / ours,), "", (1.8,), True)
    for row in others:
        if row["Workload"].endswith("small"):
            what = f"GPU step of {row['Workload']}, ms"
            rival = row["torch, at its best"]
            yield Line(
                what, (float(row["hashweave"]),), rival, (float(rival),), floor=row["Its matmuls alone"]
            )
    for name, device, bound in (("GPU", "cuda", 1.25), ("CPU", "cpu", 1.5)):
        for row in stored.rows(f"{device} budget"):
            what = f"{name} `train`'s step of {row['Workload']}: times as long at 1.6 GB as at 16 MB"
            yield Line(what, (float(row["Largest over smallest"]),), "", (bound,))
    own, wabbit = (float(row["Seconds"]) for row in stored.rows("cpu pipeline"))
    yield Line("CPU, from a file to a linear model, s", (own,), f"{wabbit:g}", (wabbit,))
    rates = stored.rows("cpu json-lines")[-1]
    duckdb, *own_rates = (float(rate.replace(",", "")) for rate in list(rates.values())[1:])
    what = "JSON Lines, parsed / also hashed and cached: times DuckDB's time to parse"
    yield Line(what, tuple(duckdb / rate for rate in own_rates), "", (1.3, 1.3))
    first, later, bare = (float(row["Million rows a second"]) for row in stored.rows("cuda pipeline")[4:7])
    yield Line("GPU `train` from text: million rows a second", (first,), "", (3,), True)
    yield Line(
        "GPU `train`, later epochs: % of the bare step's rate", (100 * later / bare,), "", (70,), True, "100"
    )


def _cpu_kernels(stored: _Stored) -> Iterator[Line]:
    def times_faster(
        what: str, table: str, workloads: list[str], bounds: tuple[float, ...], part: slice
    ) -> Line:
        duels = [[own[part] for own in stored.duel(f"cpu {table}", name)] for name in workloads]
        ratios, rival = min(
            (tuple(b / a for a, b in zip(ours, rival, strict=True)), rival) for ours, rival in duels
        )
        worst = ", at worst" * (len(workloads) > 1)
        return Line(f"CPU {what}: times faster{worst}", ratios, f"{_shown(rival)} ms", bounds, True)

    def workloads(table: str) -> list[str]:
        return [row["workload"] for row in stored.results if (row["device"], row["suite"]) == ("cpu", table)]

    both, forward, step = slice(2), slice(1), slice(1, 2)
    for name, bounds in (("dim 16", (2, 3)), ("dim 64", (1.1, 1.8)), ("multi-hot", (1.0, 2.2))):
        yield times_faster(f"bags, {name}", "bags", [name], bounds, both)
    yield times_faster(
        "`Embedding` step",
        "embeddings",
        [name for name in workloads("embeddings") if "ids" in name],
        (1,),
        step,
    )
    yield times_faster("`EmbeddingBag` step, multi-hot", "embeddings", ["fp32, bags of 64"], (1.5,), step)
    yield times_faster("`IndexLinear` step", "index-linear", ["1 output", "64 outputs"], (3,), step)
    yield times_faster("`DotInteraction` step", "interaction", ["batch 4,096, 27 x 64"], (3,), step)
    for name, bound in (("1", 1.5), ("1,024", 0.85)):
        yield times_faster(
            f"`HashedLinear`, batch {name}", "linear", [f"fp32, batch {name}, 4096 x 4096"], (bound,), forward
        )
    yield times_faster("optimizers", "optimizers", workloads("optimizers"), (1,), step)
    rate = float(stored.rows("cpu reading")[0][".tsv"].replace(",", ""))
    yield Line("Reading Criteo text: rows a second on one core", (rate,), "", (250_000,), True)


def _growth(stored: _Stored) -> Iterator[Line]:
    for name, device, bound in (("GPU", "cuda", 2), ("CPU", "cpu", 3)):
        small, large, more = (
            stored.of(f"{device} growth", own)["hashweave"][1]
            for own in ("16 MB", "1 GB", "1 GB, 10 times the ids")
        )
        yield Line(
            f"{name} sparse step: times as long on 1 GB / on ten times the ids",
            (large / small, more / large),
            "",
            (bound, 11),
        )
    few, many = (float(row["Peak, MB"]) for row in stored.rows("cpu memory"))
    yield Line("`train`'s peak memory: % more on ten times the rows", (100 * (many / few - 1),), "", (20,))


def _costs(stored: _Stored) -> Iterator[Line]:
    for name, device in (("GPU", "cuda"), ("CPU", "cpu")):
        rows = stored.rows(f"{device} host")
        ratios = tuple(
            max(float(cell.split()[0]) for cell in list(row.values())[1:-1]) / float(row["torch"])
            for row in rows
        )
        baseline = f"{' / '.join(row['torch'] for row in rows)} µs"
        yield Line(
            f"{name} host time, three kinds of call: times torch's, at worst",
            ratios,
            baseline,
            (1.2,) * len(rows),
        )
    yield Line(
        "`hashweave --help`, s", (float(stored.rows("cpu latency")[0]["Time"].split()[0]),), "", (0.5,)
    )


def _quality(stored: _Stored) -> Iterator[Line]:
    by_table = {
        "budgets": (0.735, 0.715, 0.789, 0.776, 0.745),
        "accuracy": (0.870, 0.928, 0.768, 0.785, 0.739, 0.94, 0.78),
    }
    for table, bounds in by_table.items():
        for row, bound in zip(stored.rows(table), bounds, strict=True):
            mean = float(row["hashweave"].split(",")[0])
            yield Line(f"{row['Data']}, {row.get('Budget', 'no flags')}", (mean,), "", (bound,), True)


def rows(results: list[Row], figures: dict[str, Any]) -> Iterator[Row]:
    stored = _Stored(results, figures)
    for group in (_embedding_steps, _gpu_kernels, _training, _cpu_kernels, _growth, _costs, _quality):
        for line in group(stored):
            pairs = zip(line.ours, line.bounds, strict=True)
            is_met = all(own >= bound if line.is_least else own <= bound for own, bound in pairs)
            yield {
                "Measure": line.what,
                "hashweave": _shown(line.ours),
                "Best baseline": line.baseline,
                "Floor": line.floor,
                "Target": f"{'≥' if line.is_least else '≤'} {_shown(line.bounds)}",
                "Met": "Yes" if is_met else "**No**",
            }
