"""Runs the benchmarks, updates results.csv, and remakes the tables in docs/benchmarks.md from it."""

import argparse
import gc
import importlib
import importlib.util
import platform
import re
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))  # measure this checkout

import contenders
import report
import torch
from contenders import Contender
from timing import device_time, wall_times
from workloads import BATCHES, WORKLOADS, Workload

import hashweave as hw


def describe_machine(device: str) -> dict[str, str]:
    if device == "cuda":
        hardware, packages = torch.cuda.get_device_name(), ["triton"]
    else:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        hardware = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
        packages = ["numba", *(["fbgemm_gpu"] if importlib.util.find_spec("fbgemm_gpu") else [])]
    versions = [f"hashweave {hw.__version__}", f"torch {torch.__version__}"]
    versions += [f"{name} {importlib.import_module(name).__version__}" for name in packages]
    return {"hardware": hardware, "versions": ", ".join(versions)}


def list_contenders(device: str) -> list[type[Contender]]:
    kinds = [contenders.Hashweave, contenders.HashweaveOnHashedIds, contenders.Torch]
    if device == "cuda":
        kinds.insert(2, contenders.HashweaveDeterministic)
    elif importlib.util.find_spec("fbgemm_gpu"):
        kinds.append(contenders.Fbgemm)
    else:
        print("FBGEMM is left out: install the package's `bench` extra to time it.", file=sys.stderr)
    return kinds


def prepare(kind: type[Contender], workload: Workload, rows: list[torch.Tensor]) -> Contender:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(kind.deterministic)
    contender = kind(workload, rows)
    try:
        contender.check()
    except contenders.WrongResultError as error:
        sys.exit(f"{kind.name} is wrong on {workload.name}, so no time is recorded: {error}")
    return contender


def time_all(entrants: list[Contender], method: str) -> list[float]:
    if entrants[0].device == "cpu":
        return wall_times([getattr(contender, method) for contender in entrants])
    times = []
    for contender in entrants:
        torch.use_deterministic_algorithms(contender.deterministic)
        times.append(device_time(getattr(contender, method)))
    return times


def measure(workload: Workload, device: str, kinds: list[type[Contender]]) -> list[report.Row]:
    rows = [workload.draw_rows(seed, device) for seed in range(BATCHES)]
    entrants = [prepare(kind, workload, rows) for kind in kinds]
    with torch.no_grad():
        forwards = time_all(entrants, "forward")
    results = []
    for kind, forward, step in zip(kinds, forwards, time_all(entrants, "step"), strict=True):
        print(f"{workload.name:10} {kind.name:25} {forward:8.4g} / {step:.4g} ms", flush=True)
        names = {"device": device, "workload": workload.name, "contender": kind.name}
        results.append(
            names | {"forward_ms": f"{forward:.4g}", "step_ms": f"{step:.4g}"} | describe_machine(device)
        )
    return results


def run(device: str) -> list[report.Row]:
    kinds, results = list_contenders(device), []
    for workload in WORKLOADS[device]:
        results += measure(workload, device, kinds)
        gc.collect()  # the next workload's tables may not fit beside these
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), help="without it, only the tables are remade")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if device:
        report.replace_results(device, run(device))
    report.remake_tables()


if __name__ == "__main__":
    main()
