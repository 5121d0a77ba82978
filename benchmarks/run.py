"""Runs the benchmarks, stores their results, and remakes the tables and plots in docs/ from those."""

import argparse
import gc
import importlib.util
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))  # measure this checkout

import budget
import codes
import dense
import embedding_step
import files
import hashed
import host
import latency
import optimizers
import pipeline
import plain
import plots
import report
import serving
import shapes
import step
import torch
import traffic
from contenders import Contender, WrongResultError
from machine import describe_machine
from timing import copy_bandwidth, time_alike

SUITES = {
    "bags": hashed.bags,
    "embeddings": plain.embeddings,
    "index-linear": plain.index_linears,
    "optimizers": optimizers.steps,
    "growth": hashed.growth,
    "linear": dense.linears,
    "interaction": dense.interactions,
    "linear-relu": dense.linear_relus,
    "shapes": shapes.bags,
}
# These make their own rows, and run on the devices named.
FIGURES = {
    "embedding-step": (embedding_step.figures, "cpu cuda"),
    "embedding-step-shapes": (embedding_step.other_shapes, "cpu cuda"),
    "step": (step.figures, "cpu cuda"),
    "budget": (budget.figures, "cpu cuda"),
    "pipeline": (pipeline.figures, "cpu cuda"),
    "host": (host.figures, "cpu cuda"),
    "latency": (latency.figures, "cpu cuda"),
    "serving": (lambda _: serving.latency(), "cpu"),
    "serving-threads": (lambda _: serving.threads(), "cpu"),
    "serving-ram": (lambda _: serving.ram(), "cpu"),
    "codes": (codes.lookups, "cpu cuda"),
    "static-function": (lambda _: codes.building(), "cpu"),
    "traffic": (lambda _: traffic.figures(), "cpu"),
    "reading": (lambda _: files.reading(), "cpu"),
    "json-lines": (lambda _: files.json_lines(), "cpu"),
    "memory": (lambda _: files.memory(), "cpu"),
}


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
    for contender, forward, whole in zip(
        entrants, forwards, time_alike(entrants, "step", device), strict=True
    ):
        moved = contender.bytes_moved if device == "cuda" else None
        figures = {
            "workload": workload,
            "contender": contender.name,
            "forward_ms": f"{forward:.4g}" if forward else "",
            "step_ms": f"{whole:.4g}",
            "share_of_copy": f"{moved / whole / copy_bandwidth():.3f}" if moved else "",
        }
        print(*figures.values(), sep="\t", flush=True)
        results.append(figures | describe_machine(device))
    return results


def run(suite: str, device: str) -> None:
    torch.manual_seed(0)
    if suite.startswith("embedding-step") and not importlib.util.find_spec("fbgemm_gpu"):
        print(f"{suite} is left out, since its rival is not installed: fbgemm-gpu.", file=sys.stderr)
        return
    if suite in FIGURES:
        report.replace_figures(f"{device} {suite}", FIGURES[suite][0](device), describe_machine(device))
        return
    results = []
    for workload, entrants in SUITES[suite](device):
        results += [{"device": device, "suite": suite} | row for row in measure(workload, entrants, device)]
        entrants.clear()
        gc.collect()  # the next workload's tables may not fit beside these
    report.replace_results(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="without it, only the tables are remade")
    parser.add_argument("--suite", choices=[*SUITES, *FIGURES], action="append", help="by default, all")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if arguments.suite and not arguments.device:
        parser.error("--suite needs --device")
    known = [
        *SUITES,
        *(name for name, (_, devices) in FIGURES.items() if arguments.device in devices.split()),
    ]
    if unfit := set(arguments.suite or ()) - set(known):
        parser.error(f"{unfit.pop()} does not run on {arguments.device}")
    for suite in (arguments.suite or known) if arguments.device else ():
        run(suite, arguments.device)
    report.remake_tables()
    plots.redraw()


if __name__ == "__main__":
    main()
