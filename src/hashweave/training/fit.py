"""From datasets to a trained model. The estimators and the command line both come through here."""

import contextlib
import dataclasses
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hashweave.config import Config, TrainConfig, configure
from hashweave.data.cache import row_cache
from hashweave.data.dataset import Dataset, Source
from hashweave.data.inference import infer_schema, with_new_columns
from hashweave.data.inference.overrides import with_overrides
from hashweave.data.names import WEIGHT, NameIndex, some
from hashweave.data.rows import BATCH_ENTRIES, Rows
from hashweave.data.schema import Schema
from hashweave.data.sharding import serve_rows
from hashweave.data.sources.table import all_columns
from hashweave.data.splits import DatasetStats, DataSplits, load_splits
from hashweave.data.values.labels import named_classes
from hashweave.distributed import ALONE, Ranks
from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import read_groups
from hashweave.io.model_folder import from_outline
from hashweave.models import default_model, model_class, settings_of
from hashweave.models.base import Model
from hashweave.models.unknown_ids import UnknownIds
from hashweave.sizes import format_size
from hashweave.tasks import task_for
from hashweave.tasks.base import score
from hashweave.training.callbacks import (
    Callback,
    CheckpointManager,
    EarlyStopping,
    EvalResult,
    LogEvaluations,
)
from hashweave.training.trainer import Trainer
from hashweave.version import __version__

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 8192  # for each rank
_MIN_BATCH_SIZE = 16
_MIN_STEPS_IN_AN_EPOCH = 4
_ROWS_FOR_UNKNOWN_IDS = 20_000
_CALIBRATION_GROUPS = 20
# The held-out rows are learned at these shares of the rates. At the full ones, a model that sees only those
# overfits them: on validation rows of five logs, four then lost up to 0.007 of AUC. With these, all gained.
_LAST_RATE = 0.1
_LAST_EMBEDDING_RATE = 0.5
# Where ids share their weights, a step for one disturbs the others. At 0.5, two of six such models lost AUC.
_LAST_CROWDED_RATE = 0.2
_MIN_LAST_STEPS = 64
_MAX_BATCH_PARTS = 10


class TrainResult(NamedTuple):
    model: Model  # whose `record` has its validation figures
    history: list[EvalResult]
    samples_per_second: float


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

    def start_from(self, parent: Model, name: str = "the trained model") -> None:
        """Train an earlier model further. It keeps its sizes, and by default its budget."""
        given = self.config.given()
        inherited = settings_of(dataclasses.asdict(parent.architecture))
        for key, value in inherited.items():
            if given.get(key, value) != value:
                raise InputError(f"{name} has {setting(key, value)}, which cannot change")
        size = parent.embedding_bytes
        budget = given.get("budget", max(parent.record.get("budget", 0), size))
        if budget < size:
            raise InputError(f"{name} cannot shrink: {setting('budget')} must be {format_size(size)} or more")
        self.config = configure(given | {"model": inherited["model"], "budget": budget})
        self.parent = parent
        self.schema = parent.schema
        self.record["init_from_last_rows"] = parent.record.get("last_rows")
        self.record |= {
            key: parent.record[key] for key in parent.record.keys() & {"class_values", "n_features"}
        }
        self.record["is_extended"] = True


def _settled_schema(job: Job, dataset: Dataset) -> Schema:
    config = job.config.data
    columns = all_columns(dataset.tables)
    classes = named_classes(config.classes)
    if job.schema is None:
        schema = dataclasses.replace(infer_schema(dataset), classes=classes)
    elif config.classes and classes != job.schema.classes:
        raise InputError(
            f"the trained model has the classes {some(job.schema.class_names)}, which cannot change"
        )
    else:
        schema = job.schema if job.parent is None else with_new_columns(job.schema, dataset)
        schema = with_overrides(schema, config, columns)
    if schema.sparse:
        has_weights = any(table.has_weights for table in dataset.tables)
        schema = dataclasses.replace(schema, weight=WEIGHT if has_weights else None)
    logger.info(schema.describe(max_columns=50))
    if not schema.features:
        raise InputError(f"{dataset.paths[0]} has no column left to learn from")
    known = NameIndex(schema.roles)
    unused = [name for name in columns if not known.matches(name)]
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
    task_for(schema)
    job.config = configure({"model": default_model(schema)} | job.config.given())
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
    defaults = kind.training_defaults(data.schema, entries, batch_size, eval_every)
    defaults |= {"batch_size": batch_size, "eval_every": eval_every}
    return TrainConfig(**defaults | config.train.given())


def new_model(config: Config, stats: DatasetStats) -> Model:
    task = task_for(stats.schema)
    model = model_class(str(config.model.model)).build(config.model, stats, task.outputs, config.train.seed)
    model.bias.data.copy_(task.initial_bias(stats))
    return model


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
    finds_classes = job.schema is None and not job.config.data.classes
    job.announce("reading")
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            if job.device.type == "cuda" and finds_classes:
                thread.submit(_warmup, job, schema)  # an error is left for the real training to meet
            splits = load_splits(
                dataset,
                valid,
                schema,
                find_classes=finds_classes,
                on_rows=job.advance,
                learned_up_to=job.record.get("init_from_last_rows"),
                as_released=(job.checkpoint or {}).get("as_released", False),
            )
            data = stack.enter_context(splits)
        classes = data.schema.classes
        limit = model_class(str(job.config.model.model)).max_numbered_classes
        if finds_classes and len(classes) > limit and all(name.lstrip("-").isdigit() for name in classes):
            linear = setting("model", "linear")
            hint = f"If they are classes, name them with {setting('classes')}, or train {linear}"
            raise InputError(
                f"the label has {len(classes):,} whole numbers, as an amount or an id would. {hint}"
            )
        try:
            yield data
        except torch.OutOfMemoryError as error:
            sizes = ", ".join(map(setting, ("batch_size", "dim", "top")))
            raise InputError(
                f"{job.device} is out of memory. Lower {sizes} or {setting('budget')}"
            ) from error


def _built_on_first_rank(job: Job, data: DataSplits, build: Callable[[DatasetStats], Model]) -> Model:
    """The first rank builds it from the rows of all, so it is the one that a lone process would build."""
    job.announce("counting ids")
    stats = data.stats(job.device)
    model = None
    if job.ranks.is_first:
        model = build(stats)
        job.ranks.broadcast_object(None)
    else:
        serve_rows([data.training, data.validation], job.ranks)
    if job.ranks.size > 1:
        model = job.ranks.broadcast_object(model and model.cpu())
    assert model is not None
    return model.to(job.device).train()


def _calibration_curve(trainer: Trainer) -> list[list[float]]:
    """Return the mean predicted and observed values, in groups of about one size. Ties stay together."""
    # Made at once: small arrays kept between the batches' large ones would fragment the heap.
    table = torch.empty(trainer.data.validation.count, 3, device=trainer.model.device)
    start = 0
    for scored in score(trainer.model, trainer.validation_batches()):
        end = start + len(scored.labels)
        table[start:end] = torch.stack([*trainer.task.predicted_and_observed(scored), scored.weights], 1)
        start = end
    predicted, observed, weights = trainer.data.ranks.concatenate(table.cpu().numpy()).T
    edges = np.quantile(predicted, np.linspace(0, 1, _CALIBRATION_GROUPS + 1)[1:-1])
    groups = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    means = (
        np.bincount(groups, values * weights) / np.bincount(groups, weights)
        for values in (predicted, observed)
    )
    return [mean.round(6).tolist() for mean in means]


def _conclude(trainer: Trainer) -> TrainResult:
    """Record what the validation rows tell, before the model learns them."""
    state = trainer.state
    validation = trainer.data.validation
    metrics = trainer.measure()
    unknown = UnknownIds(trainer.model)
    for rows in validation.in_order():
        unknown.add(rows, 1 + _ROWS_FOR_UNKNOWN_IDS * len(rows) // validation.count)
    trainer.model.record |= {
        "best_epoch": state.best_epoch,
        "validation": metrics,
        "unknown_ids": unknown.shares(trainer.data.ranks),
        "calibration_curve": _calibration_curve(trainer),
    }
    for callback in trainer.callbacks:
        callback.on_best_model(trainer)
    if state.best_epoch == 0:
        logger.warning("no evaluation beat the model that the training started from, so its weights are kept")
    if state.best_epoch == trainer.config.epochs:
        logger.info(
            f"validation was at its best at the last evaluation, so more {setting('epochs')} may gain"
        )
    if trainer.task.is_chance(metrics):
        logger.warning("on the validation rows, the model ranks no better than chance")
    return TrainResult(trainer.model, state.history, state.rows_seen / state.seconds)


def _last_passes(
    model: Model, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback]
) -> Trainer:
    """Return a trainer that learns the held-out rows gently, and does not evaluate."""
    assert config.batch_size and config.l2 is not None
    rows = int(data.ranks.sum(data.validation.count))
    # On a million ratings, three passes overfitted a network and lost 0.003 of AUC, where one gained 0.002.
    passes = max(1, round(model.record["best_epoch"]))
    if model.overfits_quickly:
        passes = min(passes, math.ceil(_MIN_LAST_STEPS * config.batch_size / _MAX_BATCH_PARTS / rows))
    # Adam moves a weight by the step, and not by the row. So few rows come in parts of the usual batch.
    batch_size = min(
        config.batch_size, max(passes * rows // _MIN_LAST_STEPS, config.batch_size // _MAX_BATCH_PARTS, 1)
    )
    batch_size += -batch_size % data.ranks.size
    embedding_rate = _LAST_CROWDED_RATE if model.is_crowded else _LAST_EMBEDDING_RATE
    changes = {
        "epochs": passes,
        "batch_size": batch_size,
        "eval_every": None,
        "learning_rate": _LAST_RATE * (config.learning_rate or 0),
        "embedding_learning_rate": embedding_rate * (config.embedding_learning_rate or 0),
        # The penalty is shared out over an epoch's rows, and is to weigh on a step as it did.
        "l2": max(rows, batch_size) / max(data.rows, config.batch_size) * config.l2,
        "ema_steps": min(config.ema_steps, passes * math.ceil(rows / batch_size)),
    }
    # A row's gradient stays as large as it was, since the optimizer remembers their size.
    mean_weight = data.mean_weight * config.batch_size / batch_size
    held_out = data._replace(training=data.validation, rows=rows)
    return Trainer(model, held_out, config.model_copy(update=changes), callbacks, mean_weight)


def _environment(device: torch.device) -> dict[str, Any]:
    """Return what the last bits of a result depend on."""
    versions = {"torch": str(torch.__version__), "hashweave": __version__}
    return {"device": str(device), "threads": torch.get_num_threads()} | versions


def _first_trainer(job: Job, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback]) -> Trainer:
    def build(stats: DatasetStats) -> Model:
        if job.parent is None:
            return new_model(job.config, stats)
        return job.parent.extend(job.config.model.budget, stats, config.seed)

    trainer = Trainer(_built_on_first_rank(job, data, build), data, config, callbacks)
    if job.parent is not None:
        job.parent = None  # a linear model has been copied
        trainer.evaluate()
        trainer.optimizer.protect_trained_weights(data)
    return trainer


def _resumed_trainer(
    job: Job, data: DataSplits, config: TrainConfig, callbacks: Sequence[Callback], path: Path
) -> Trainer:
    assert job.checkpoint is not None
    saved = job.checkpoint["training"]
    groups = job.ranks.broadcast_dict(read_groups(path) if job.ranks.is_first else {})
    model = from_outline(job.checkpoint)
    model.load_state_dict(groups["model"], assign=True)
    model.record = dict(saved)
    model.to(job.device).train()
    is_last = "validation" in saved
    if is_last and config.epochs != saved["epochs"]:
        hint = f"Pass {setting('epochs', saved['epochs'])}"
        raise InputError(f"the training is past its epochs, and at its last passes. {hint}")
    trainer = (_last_passes if is_last else Trainer)(model, data, config, callbacks)
    trainer.restore(job.checkpoint["progress"], groups)
    logger.info(f"resuming after step {trainer.step:,}{' on the held-out rows' * is_last}")
    for name, value in _environment(job.device).items():
        if saved[name] != value:
            logger.info(f"{name} was {saved[name]} and is now {value}, so the rounding may change")
    return trainer


def fit_splits(job: Job, data: DataSplits, checkpoints: CheckpointManager | None = None) -> TrainResult:
    """Train until validation stops improving, and then learn the held-out rows."""
    callbacks = [EarlyStopping(), LogEvaluations(), *job.callbacks, *filter(None, [checkpoints])]
    if job.checkpoint is None or checkpoints is None:
        config = train_config_for(job.config, data)
        trainer = _first_trainer(job, data, config, callbacks)
        trainer.model.record = {}
    else:
        config = configure(job.checkpoint["training"] | {"epochs": job.config.train.epochs}).train
        config = config.model_copy(
            update={"batch_size": -(-(config.batch_size or 1) // job.ranks.size) * job.ranks.size}
        )
        trainer = _resumed_trainer(job, data, config, callbacks, checkpoints.path)
    model = trainer.model
    model.record |= config.model_dump() | {"budget": job.config.model.budget} | job.record
    model.record |= data.record | _environment(job.device)
    if "validation" in model.record:
        assert job.checkpoint is not None
        result = TrainResult(model, *job.checkpoint["result"])
    else:
        trainer.fit()
        result = _conclude(trainer)
        if not data.is_held_out:
            return result
        if checkpoints is not None:
            checkpoints.notes["result"] = result[1:]
        groups = trainer.optimizer.state_groups()
        del trainer, groups["average"]  # with their copies of the memory, and the CUDA graph

        def admit(stats: DatasetStats) -> Model:
            model.admit_held_out(job.config.model.budget, stats, is_extended="is_extended" in job.record)
            return model

        trainer = _last_passes(_built_on_first_rank(job, data, admit), data, config, callbacks)
        trainer.optimizer.load_state_groups(groups, is_new_stage=True)
        del groups
    trainer.fit("learning the held-out rows")
    return result._replace(model=trainer.model)


def fit(job: Job) -> TrainResult:
    with read_splits(job, *open_datasets(job)) as data:
        return fit_splits(job, data)
