"""Arranges the embedding step's stored results for the docs."""

from collections.abc import Iterable
from typing import Any

Result = dict[str, Any]
FUSED, ORDINARY, ADAM = "in backward", "backward, then step", "in backward, AdamW"


class Times:
    """One workload's results."""

    def __init__(self, results: list[Result]) -> None:
        self.results = results

    def of(self, contender: str, figure: str = "wall_ms") -> tuple[float, ...]:
        """One for each size of memory: the least among the precisions."""
        least: dict[int, float] = {}
        for result in self.results:
            if result["contender"] == contender and figure in result:
                size = result["compression"]
                least[size] = min(result[figure], least.get(size, result[figure]))
        return tuple(least.values())

    def rival(self) -> float:
        return min(result["wall_ms"] for result in self.results if result["compression"] == 1)

    def speedups(self) -> tuple[float, ...]:
        return tuple(self.rival() / time for time in self.of(FUSED))


def by_workload(results: list[Result]) -> dict[str, Times]:
    names = dict.fromkeys(result["workload"] for result in results)
    return {name: Times([result for result in results if result["workload"] == name]) for name in names}


def _shown(numbers: Iterable[float]) -> str:
    return " / ".join(f"{number:.3g}" for number in numbers)


def _cell(times: Times, contender: str) -> str:
    on_device = times.of(contender, "device_ms")
    return _shown(times.of(contender)) + (f" ({_shown(on_device)})" if on_device else "")


def _steps(results: list[Result]) -> list[dict[str, str]]:
    rows = []
    for name, workload in by_workload(results).items():
        for bits in dict.fromkeys(result["bits"] for result in workload.results):
            times = Times([result for result in workload.results if result["bits"] == bits])
            row = {"Workload": name, "Bits": str(bits), "FBGEMM": _cell(times, "FBGEMM")}
            row |= {"torch": _cell(times, "torch"), "In the backward": _cell(times, FUSED)}
            row |= {"Backward, then step": _shown(times.of(ORDINARY)), "AdamW": _shown(times.of(ADAM))}
            row["FBGEMM's GB"] = _shown(times.of("FBGEMM", "peak_gb"))
            row["hashweave's GB"] = _shown(times.of(FUSED, "peak_gb"))
            rows.append({column: cell for column, cell in row.items() if cell})
    return rows


def _shapes(results: list[Result]) -> list[dict[str, str]]:
    rows = []
    for name, times in by_workload(results).items():
        row = {"Workload": name, "FBGEMM": _cell(times, "FBGEMM"), "torch": _cell(times, "torch")}
        row |= {"hashweave": _cell(times, FUSED), "With 64-bit ids": _cell(times, f"{FUSED}, 64-bit ids")}
        row["Times faster"] = f"{times.speedups()[0]:.1f}"
        rows.append({column: cell for column, cell in row.items() if cell})
    return rows


ARRANGEMENTS = {"embedding-step": _steps, "embedding-step-shapes": _shapes}
