"""`train`'s own step, as its memory grows a hundredfold."""

import dataclasses
from collections.abc import Iterator

from step import SETTINGS, AsInTrain, draw_examples, ours
from timing import step_times

from hashweave.models.hashed import HashedModel

MEMORIES = {"16 MB": 4_000_000, "160 MB": 40_000_000, "1.6 GB": 400_000_000}  # in float32 weights


def _row(name: str, device: str) -> dict[str, str]:
    like = ours(SETTINGS[name], draw_examples(SETTINGS[name], device))[-1]
    contenders = []
    for numel in MEMORIES.values():
        architecture = dataclasses.replace(like.model.architecture, memory_numel=numel)
        contenders.append(AsInTrain(HashedModel(like.model.schema, architecture).to(device), like.batches))
        contenders[-1].check()
    times = step_times([contender.step for contender in contenders], device)
    cells = {memory: f"{time:.3g}" for memory, time in zip(MEMORIES, times, strict=True)}
    return {"Workload": name} | cells | {"Largest over smallest": f"{times[-1] / times[0]:.2f}"}


def figures(device: str) -> Iterator[dict[str, str]]:
    return (_row(name, device) for name in ["DLRM, big"] * (device == "cuda") + ["DCNv2, small"])
