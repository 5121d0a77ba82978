"""A training's inputs and settings, and the data and the first model that follow from them."""

import contextlib
import dataclasses
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from hashweave.config import Config, TrainConfig, configure
from hashweave.data.cache import row_cache
from hashweave.data.dataset import Dataset, Source
from hashweave.data.names import WEIGHT, NameIndex, some
from hashweave.data.rows import BATCH_ENTRIES, Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import serve_rows
from hashweave.data.sources.table import all_columns
from hashweave.data.splits import DatasetStats, DataSplits, load_splits
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import Groups
from hashweave.io.model_folder import from_outline
from hashweave.models import model_class, settings_of
from hashweave.models.base import Model
from hashweave.models.coded import CodedModel
from hashweave.sizes import format_size
from hashweave.tasks import check_settings, row_task_for, task_class, task_for
from hashweave.training.callbacks import Callback
from hashweave.training.trainer import Trainer
from hashweave.version import __version__

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=Model)
_NewTrainer = Callable[[Model], Trainer]
_MAX_BATCH_SIZE = 8192  # for each rank
# With 256 rows a step, iris took 20 steps in all and reached an accuracy of 0.87. With these, 0.96.
_MIN_BATCH_SIZE = 16
_MIN_STEPS_IN_AN_EPOCH = 4


@dataclasses.dataclass
class Job:
    """A training: its inputs and settings, and what it starts from."""

    source: Source
    valid: Source | None
    config: Config
    device: torch.device
    callbacks: Sequence[Callback] = ()
    ranks: Ranks = ALONE
    parent: Model | None = None  # an earlier model, which the training changes
    checkpoint: dict[str, Any] | None = None  # the record of the one to go on from
    schema: Schema | None = None  # unless it is to be inferred
    record: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the model's

    def __post_init__(self) -> None:
        self.record = {"settings": self.config.given()} | self.record
        if (self.config.train.batch_size or 0) % self.ranks.size:
            size = setting("batch_size", self.config.train.batch_size)
            raise InputError(f"{size} cannot be divided evenly among {self.ranks.size} ranks")

    def announce(self, stage: str) -> None:
        for callback in self.callbacks:
            callback.on_stage(stage, None)

    def advance(self, rows: int) -> None:
        for callback in self.callbacks:
            callback.on_rows(rows)

    def on_first_rank(self, data: DataSplits, stage: str, work: Callable[[DatasetStats], _T]) -> _T:
        """The first rank works on the rows of all, so the result is the one that a lone process would get."""
        self.announce(stage)
        stats = data.stats(self.device)
        result: Any = None
        if self.ranks.is_first:
            result = work(stats)
            self.ranks.broadcast_object(None)
        else:
            serve_rows([data.training, data.validation], self.ranks)
        if self.ranks.size > 1:
            result = self.ranks.broadcast_object(result.cpu() if isinstance(result, Model) else result)
        if isinstance(result, Model):
            result.to(self.device).train()
        return result

    def _environment(self) -> dict[str, Any]:
        """Return what the last bits of a result depend on."""
        versions = {"torch": str(torch.__version__), "hashweave": __version__}
        return {"device": str(self.device), "threads": torch.get_num_threads()} | versions

    def record_of(self, config: TrainConfig, data: DataSplits) -> dict[str, Any]:
        """Return what a model notes of this training."""
        settings = config.model_dump() | {"budget": self.config.model.budget}
        return settings | self.record | data.record | self._environment()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Train in float32, by which the budget is counted, and say what to do if a GPU is too small."""
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        except torch.OutOfMemoryError as error:
            sizes = ", ".join(map(setting, ("batch_size", "dim", "top", "budget")))
            raise InputError(f"{self.device} is out of memory. Lower one of {sizes}") from error
        finally:
            torch.set_default_dtype(dtype)

    def resumed_config(self) -> TrainConfig:
        assert self.checkpoint is not None
        saved = self.checkpoint["training"]
        batch_size = saved["batch_size"] + -saved["batch_size"] % self.ranks.size
        return configure(saved | {"epochs": self.config.train.epochs, "batch_size": batch_size}).train

    def resumed_trainer(self, groups: Groups, first: _NewTrainer, last: _NewTrainer) -> Trainer:
        """Go on from the checkpoint, with the trainer of the epochs or with that of the last passes."""
        assert self.checkpoint is not None
        saved = self.checkpoint["training"]
        model = from_outline(self.checkpoint)
        model.load_state_dict(groups["model"], assign=True)
        model.record = dict(saved)
        model.to(self.device).train()
        is_last = "validation" in saved
        if is_last and self.config.train.epochs != saved["epochs"]:
            hint = f"Pass {setting('epochs', saved['epochs'])}"
            raise InputError(f"the training is past its epochs, and at its last passes. {hint}")
        trainer = (last if is_last else first)(model)
        trainer.restore(self.checkpoint["progress"], groups)
        logger.info(f"resuming after step {trainer.step:,}{' on the held-out rows' * is_last}")
        for name, value in self._environment().items():
            if saved[name] != value:
                logger.info(f"{name} was {saved[name]} and is now {value}, so the rounding may change")
        return trainer

    def start_from(self, parent: Model, name: str = "the trained model") -> None:
        """Train an earlier model further. It keeps its sizes, and by default its budget."""
        given = self.config.given()
        inherited = settings_of(dataclasses.asdict(parent.architecture)) | {"task": parent.schema.task}
        for key, value in reversed(inherited.items()):  # a wrong task is the cause of any other difference
            if given.get(key, value) != value:
                raise InputError(f"{name} has {setting(key, value)}, which cannot change")
        if isinstance(parent, CodedModel) and not parent.training_state:
            lack = "its file training-*.state, which lists the ids that have codes"
            raise InputError(f"{name} cannot be trained further without {lack}. Restore it, or train anew")
        size = parent.embedding_bytes
        budget = given.get("budget", max(parent.record.get("budget", 0), size))
        if budget < size:
            raise InputError(f"{name} cannot shrink: {setting('budget')} must be {format_size(size)} or more")
        self.config = configure(given | {"model": inherited["model"], "budget": budget})
        self.parent = parent
        self.schema = parent.schema
        self.record |= {key: parent.record.get(key) for key in ("class_values", "n_features")}
        self.record |= {"init_from_last_rows": parent.record.get("last_rows"), "is_extended": True}


def _settled_schema(job: Job, dataset: Dataset) -> Schema:
    name = job.config.data.task if job.schema is None else job.schema.task
    check_settings(name, job.config.data)
    if job.schema is None:
        schema = task_class(name).infer_schema(dataset)
    else:
        schema = task_class(name).adapt_schema(job.schema, dataset, may_grow=job.parent is not None)
    if schema.sparse:
        has_weights = any(table.has_weights for table in dataset.tables)
        schema = dataclasses.replace(schema, weight=WEIGHT if has_weights else None)
    logger.info(schema.describe(max_columns=50))
    if not schema.features:
        raise InputError(f"{dataset.paths[0]} has no column left to learn from")
    known = NameIndex(schema.roles)
    unused = [name for name in all_columns(dataset.tables) if not known.matches(name)]
    if unused and not schema.sparse:
        logger.info(f"left out, since the schema lacks them: {some(unused)}")
    return schema


def open_datasets(job: Job) -> tuple[Dataset, Dataset | None, Schema]:
    """Open the inputs, and settle the schema and the kind of model. No more than a sample is read."""
    dataset = Dataset(job.source, job.config.data, job.schema, job.ranks)
    valid = Dataset(job.valid, job.config.data, job.schema, job.ranks) if job.valid else None
    if not (job.checkpoint or {}).get("as_released"):
        dataset.leave_out_repeats(valid)
    files = [[table.fingerprint() for table in part.tables] if part else [] for part in (dataset, valid)]
    job.ranks.require_agreement("files", files)
    job.record["files"] = f"{zlib.crc32(str(files).encode()):08x}"
    schema = _settled_schema(job, dataset)
    names = task_for(schema).model_names
    job.config = configure({"model": names[0]} | job.config.given())
    if job.config.model.model not in names:
        given = job.config.model.model
        raise InputError(f"{setting('model')} must be one of {', '.join(sorted(names))}, not {given!r}")
    model_class(str(job.config.model.model)).check(job.config.model, schema)
    return dataset, valid, schema


def train_config_for(config: Config, data: DataSplits) -> TrainConfig:
    """Fill in the settings that follow from the data and the kind of model."""
    kind = model_class(str(config.model.model))
    ranks = data.ranks.size
    entries = data.entries / data.rows
    largest = ranks * min(_MAX_BATCH_SIZE, BATCH_ENTRIES / max(entries, data.schema.class_count))
    smallest = min(kind.min_batch_size, max(_MIN_BATCH_SIZE, data.rows // _MIN_STEPS_IN_AN_EPOCH))
    batch_size = 2 ** int(math.log2(max(1, min(max(data.rows // 256, smallest), largest))))
    batch_size = config.train.batch_size or batch_size + -batch_size % ranks
    steps = math.ceil(data.rows / batch_size)
    eval_every = min(max(math.ceil(steps / 4), 16), steps)
    defaults = kind.training_defaults(str(config.model.model), data.schema, entries, batch_size, eval_every)
    defaults |= {"batch_size": batch_size, "eval_every": eval_every}
    return TrainConfig(**defaults | config.train.given())


def with_initial_bias(model: _Model, stats: DatasetStats) -> _Model:
    model.bias.data.copy_(row_task_for(stats.schema).initial_bias(stats))
    return model


def new_model(config: Config, stats: DatasetStats) -> Model:
    kind = model_class(str(config.model.model))
    outputs = row_task_for(stats.schema).outputs
    return with_initial_bias(kind.build(config.model, stats, outputs, config.train.seed), stats)


def _warmup(job: Job, schema: Schema) -> None:
    """Train on a few blank rows, which loads and compiles the GPU's kernels. It spares an H100 a second."""
    rows = Rows.blank(schema, 4096)
    rows.records["label"][::2] = 1
    with row_cache(schema) as cache, torch.cuda.device(job.device):
        cache.append(rows)
        data = DataSplits(schema, cache, cache, ALONE, len(rows), 0, cache.class_weights(), False, {})
        config = configure(job.config.given() | {"epochs": 1, "batch_size": len(rows)})
        model = new_model(config, data.stats(job.device)).to(job.device)
        Trainer(model, data, train_config_for(config, data)).fit()


@contextlib.contextmanager
def read_splits(job: Job, dataset: Dataset, valid: Dataset | None, schema: Schema) -> Iterator[DataSplits]:
    finds_classes = job.schema is None and not job.config.data.classes and not schema.loss
    history: dict[str, Any] = {"learned_up_to": job.record.get("init_from_last_rows")}
    history["as_released"] = (job.checkpoint or {}).get("as_released", False)
    job.announce("reading")
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1, "warmup") as thread:
            if job.device.type == "cuda" and finds_classes and schema.has_one_class:
                thread.submit(_warmup, job, schema)  # an error is left for the real training to meet
            splits = load_splits(dataset, valid, schema, job.advance, find_classes=finds_classes, **history)
            data = stack.enter_context(splits)
        if job.schema is None:
            data = dataclasses.replace(data, schema=row_task_for(data.schema).fit_schema(data))
        yield data
