"""The whole training step, through the class that `hashweave train` runs, beside rivals on full tables."""

import copy
import importlib.util
from collections.abc import Iterator

import torch
from contenders import LEARNING_RATE, Contender, require_close_in_norm
from step_rivals import NUMBERS, Example, Fbgemm, MatmulsAlone, Setting, TorchAtItsBest, TorchEager, TorchRec
from timing import step_times
from workloads import BATCHES, WORKLOADS, Workload

import hashweave as hw
from hashweave.config import TrainConfig
from hashweave.data.batch import Batch
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.models.hashed import HashedModel
from hashweave.models.networks import default_sizes
from hashweave.models.neural import Architecture
from hashweave.training.optimizers import Optimizer
from hashweave.training.step import TrainStep

_CHECK_ROWS = 4096
_WIDE, _SMALL = WORKLOADS["cuda"][:2]
BIG, SMALL = (_WIDE, (512, 256), (1024, 1024, 512, 256)), (_SMALL, (512, 256, 64), (512, 256))
SETTINGS = {
    "DLRM, big": Setting("dlrm", *BIG),
    "DLRM, small": Setting("dlrm", *SMALL),
    "DCNv2, big": Setting("dcn", *BIG),
    "DCNv2, small": Setting("dcn", *SMALL),
}


def draw_examples(setting: Setting, device: str) -> list[Example]:
    size = setting.ids.batch
    return [
        (
            torch.randn(size, NUMBERS, device=device),
            setting.ids.draw_rows(seed, device).T.contiguous(),
            (torch.rand(size, device=device) < 0.25).float(),
        )
        for seed in range(BATCHES)
    ]


class AsInTrain(Contender):
    """With Adam, the memory's penalty and the running average."""

    name = "hashweave, as in `train`"

    def __init__(self, model: HashedModel, batches: list[Batch]) -> None:
        self.model = model
        self.batches = batches
        self.taken = 0
        size = len(batches[0])
        defaults = model.training_defaults(model.architecture.network, model.schema, 0, size, steps=100)
        config = TrainConfig(batch_size=size, **defaults)
        self.run = TrainStep(model, config, rows=10**12)

    def step(self, batch: int) -> None:
        self.taken += 1
        self.run(self.batches[batch], self.taken)

    def check(self) -> None:
        for batch in range(2):  # so that the one that is checked is a replay on new rows
            self.step(batch)
        oracle, rows = copy.deepcopy(self.model), self.batches[2]
        self.step(2)
        for start in range(0, len(rows), _CHECK_ROWS):
            part = rows.map(lambda tensor, start=start: tensor[start : start + _CHECK_ROWS])
            with hw.backend("reference"):
                logits = oracle(*part.inputs())
            (torch.nn.functional.softplus(logits * (1 - 2 * part.labels)).sum() / len(rows)).backward()
        dtype = torch.bfloat16 if self.model.device.type == "cuda" else torch.float32
        for half in ("embeddings", "network"):
            grads = (
                [own.grad for own in getattr(model, half).parameters()] for model in (self.model, oracle)
            )
            require_close_in_norm(*grads, dtype)


class Sgd(Optimizer):
    def __init__(self, model: HashedModel, config: TrainConfig) -> None:
        super().__init__(model, config, rows=1)
        self.inner = hw.optim.SGD(model.parameters(), LEARNING_RATE)


class WithSgd(AsInTrain):
    name = "hashweave"

    def __init__(self, model: HashedModel, batches: list[Batch]) -> None:
        super().__init__(model, batches)
        self.run.optimizer = Sgd(model, self.run.optimizer.config)


def ours(setting: Setting, examples: list[Example]) -> list[Contender]:
    ids, device, batches = setting.ids, examples[0][0].device, []
    names = [f"column {index}" for index in range(NUMBERS + len(ids.tables))]
    schema = Schema("label", tuple(names[:NUMBERS]), tuple(names[NUMBERS:]))
    for example in examples:
        rows = Rows.blank(schema, ids.batch)
        for field, values in zip(("numbers", "ids", "label"), example, strict=True):
            rows.records[field] = values.cpu().numpy()
        batches.append(rows.as_batch().map(lambda tensor: tensor.to(device)))
    sizes = default_sizes(setting.network) | {"top": list(setting.top)}
    if setting.network == "dlrm":
        sizes["bottom"] = list(setting.bottom)
    numel = ids.memory_numel // ids.chunk * ids.chunk
    architecture = Architecture(setting.network, sizes, ids.dim, ids.chunk, numel, "float32", "robe")
    return [kind(HashedModel(schema, architecture).to(device), batches) for kind in (WithSgd, AsInTrain)]


def full_tables(ids: Workload, device: str) -> torch.Tensor:
    return torch.empty(sum(ids.tables), ids.dim, device=device).uniform_(-0.1, 0.1)


def entrants(setting: Setting, device: str) -> Iterator[Contender]:
    examples = draw_examples(setting, device)
    yield from ours(setting, examples)
    table = full_tables(setting.ids, device)
    yield TorchEager(setting, examples, table)
    if device == "cuda":
        yield TorchAtItsBest(setting, examples, table)
        if importlib.util.find_spec("fbgemm_gpu"):
            yield Fbgemm(setting, examples, table)
    elif setting.network == "dlrm" and importlib.util.find_spec("torchrec"):
        yield TorchRec(setting, examples, table)
    yield MatmulsAlone(setting, examples, table)


def _row(name: str, device: str) -> dict[str, str]:
    contenders = list(entrants(SETTINGS[name], device))
    for contender in contenders:
        contender.check()
    times = step_times([contender.step for contender in contenders], device)
    return {"Workload": name} | {own.name: f"{time:.3g}" for own, time in zip(contenders, times, strict=True)}


def figures(device: str) -> Iterator[dict[str, str]]:
    return (_row(name, device) for name in SETTINGS if device == "cuda" or name.endswith("small"))
