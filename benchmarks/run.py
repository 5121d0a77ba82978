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

import dense
import hashed
import optimizers
import plain
import report
import torch
from contenders import Contender, WrongResultError
from timing import copy_bandwidth, time_alike

import hashweave as hw

SUITES = {
    "bags": hashed.bags,
    "embeddings": plain.embeddings,
    "index-linear": plain.index_linears,
    "optimizers": optimizers.steps,
    "growth": hashed.growth,
    "linear": dense.linears,
    "interaction": dense.interactions,
    "linear-relu": dense.linear_relus,
}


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


def measure(workload: str, entrants: list[Contender], device: str) -> list[report.Row]:
    for contender in entrants:
        torch.use_deterministic_algorithms(contender.deterministic)
        try:
            contender.check()
        except WrongResultError as error:
            sys.exit(f"{contender.name} is wrong on {workload}, so no time is recorded: {error}")
    torch.use_deterministic_algorithms(False)
    with torch.no_grad():
        forwards = (
            time_alike(entrants, "forward", device) if entrants[0].has_forward else [None] * len(entrants)
        )
    results = []
    for contender, forward, step in zip(
        entrants, forwards, time_alike(entrants, "step", device), strict=True
    ):
        moved = contender.bytes_moved if device == "cuda" else None
        figures = {
            "workload": workload,
            "contender": contender.name,
            "forward_ms": f"{forward:.4g}" if forward else "",
            "step_ms": f"{step:.4g}",
            "share_of_copy": f"{moved / step / copy_bandwidth():.3f}" if moved else "",
        }
        print(*figures.values(), sep="\t", flush=True)
        results.append(figures | describe_machine(device))
    return results


def run(suite: str, device: str) -> list[report.Row]:
    torch.manual_seed(0)
    results = []
    for workload, entrants in SUITES[suite](device):
        results += [{"device": device, "suite": suite} | row for row in measure(workload, entrants, device)]
        entrants.clear()
        gc.collect()  # the next workload's tables may not fit beside these
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="without it, only the tables are remade")
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="by default, all")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if arguments.suite and not arguments.device:
        parser.error("--suite needs --device")
    for suite in (arguments.suite or SUITES) if arguments.device else ():
        report.replace_results(run(suite, arguments.device))
    report.remake_tables()


if __name__ == "__main__":
    main()
