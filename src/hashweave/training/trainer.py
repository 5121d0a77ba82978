"""The training loop. It knows no network, task or flag."""

import copy
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashweave.config import TrainConfig
from hashweave.data.batch import Batch
from hashweave.data.loader import batches_in_order, to_device
from hashweave.data.rows import Rows
from hashweave.data.splits import DataSplits
from hashweave.errors import InputError, setting
from hashweave.io.checkpoint import Groups
from hashweave.models.base import Model
from hashweave.tasks import task_for
from hashweave.tasks.base import Metrics
from hashweave.training.callbacks import Callback, EvalResult
from hashweave.training.step import TrainStep

logger = logging.getLogger(__name__)

_COUNTS = ("rows", "users")  # which are alike in every evaluation
_MAX_GPU_ROWS = 2**17
_BYTES_IN_A_FORWARD = 6 * 4  # for each element of the widest activation
# Of a GPU's memory. Validation rows that take no more than the second stay there between evaluations.
_SHARE_FOR_A_FORWARD = 1 / 8
_SHARE_FOR_ROWS = 1 / 32


@dataclasses.dataclass
class TrainerState:
    """Checkpoints store these fields by name."""

    shuffle_state: Any  # this rank's generator's, at the start of `epoch`
    epoch: int = 0
    step: int = 0
    rows_seen: int = 0  # by all ranks
    loss_rows: int = 0  # of those, since the last evaluation
    seconds: float = 0.0  # in the steps alone
    best_loss: float | None = None
    best_epoch: float = 0.0
    stale_evals: int = 0
    history: list[EvalResult] = dataclasses.field(default_factory=list)


class Trainer:
    """Fits a model by a config whose fields are all filled in. Without `eval_every`, it never evaluates.

    Rows' weights are divided by `mean_weight`, which by default is their mean.
    """

    def __init__(
        self,
        model: Model,
        data: DataSplits,
        config: TrainConfig,
        callbacks: Sequence[Callback] = (),
        mean_weight: float | None = None,
    ) -> None:
        assert config.batch_size is not None
        self.model = model
        self.task = task_for(model.schema)
        self.data = data
        self.config = config
        self.callbacks = callbacks
        self.state = TrainerState(np.random.default_rng([config.seed, data.ranks.rank]).bit_generator.state)
        self.should_stop = False
        self.has_converged = False  # by which EarlyStopping ends it, and not the whole training
        self.should_interrupt = False  # a CheckpointManager obeys it
        self._batch_size = config.batch_size
        rows = round(data.rows / data.kept_share)  # so that sampling leaves the penalty as strong as it was
        self._step = TrainStep(model, config, rows, mean_weight or data.mean_weight, data.ranks)
        self.optimizer = self._step.optimizer
        self._best: dict[str, Tensor] = {}
        self._resident: list[Batch] = []

    @property
    def step(self) -> int:
        return self.state.step

    def fit(self, stage: str = "training") -> None:
        """Train until the epochs end or a callback stops it. Leave the model as it will be saved."""
        state = self.state
        total = self.config.epochs * self.data.rows
        for callback in self.callbacks:
            callback.on_stage(stage, total)
            callback.on_rows(state.rows_seen)
        began = time.perf_counter()
        for batch in self._batches():
            self.train_step(batch)
            is_last = self.should_stop or state.rows_seen == total
            every = self.config.eval_every
            evaluates = every and (is_last or self.step % every == 0)
            loss = self._loss_sum() if evaluates or is_last else 0  # which waits for a GPU
            state.seconds += time.perf_counter() - began
            if evaluates:
                self.evaluate(loss / state.loss_rows)
            if is_last or self.should_stop or self.has_converged:
                break
            for callback in self.callbacks:
                callback.on_step(self)
            began = time.perf_counter()
        if not self._best:
            with self.optimizer.averaged():
                self._best = {name: tensor.detach() for name, tensor in self._tensors().items()}
        for name, tensor in self._tensors().items():
            tensor.data = self._best.get(name, tensor.data)
        self.model.zero_grad()
        self.model.load_stored_state(self.model.stored_state())  # which rounds a memory of 8 bits

    def _tensors(self) -> dict[str, Tensor]:
        return {**dict(self.model.named_buffers()), **dict(self.model.named_parameters())}

    def _batches(self) -> Iterator[Batch]:
        state = self.state
        device = self.model.device
        generator = np.random.default_rng(0)
        generator.bit_generator.state = state.shuffle_state
        while True:
            size = self._batch_size // self.data.ranks.size
            options: dict[str, Any] = {"threaded": device.type != "cpu", "id_dropout": self.config.id_dropout}
            shuffled = self.data.training.shuffled_batches(size, generator, **options)
            # A rank with one row fewer may end an epoch on an empty batch.
            padded = itertools.chain[Any](shuffled, [Rows.blank(self.data.training.schema, 0)])
            done = math.ceil((state.rows_seen - state.epoch * self.data.rows) / self._batch_size)
            steps = math.ceil(self.data.rows / self._batch_size)
            yield from to_device(itertools.islice(padded, done, steps), device)
            state.epoch += 1
            state.shuffle_state = generator.bit_generator.state

    def train_step(self, batch: Batch) -> None:
        state = self.state
        state.step += 1
        if not self.model.training:
            self.model.train()
        self._step(batch, state.step)
        rows = min(self._batch_size, self.data.rows - state.rows_seen % self.data.rows)
        state.rows_seen += rows
        state.loss_rows += rows
        for callback in self.callbacks:
            callback.on_rows(rows)

    def _loss_sum(self) -> float:
        total = float(self.data.ranks.sum(float(self._step.loss_sum)))
        if not math.isfinite(total):
            hint = f"No model was saved. Is {setting('learning_rate')} too high?"
            raise InputError(f"the training loss turned NaN or infinite by step {self.step:,}. {hint}")
        return total

    def validation_batches(self) -> Iterable[Batch]:
        device = self.model.device
        cache = self.data.validation
        if device.type != "cuda":
            return batches_in_order(cache, device, self.task.batch_size)
        # A GPU's batches must be large, or the host would set the pace.
        capacity = torch.cuda.get_device_properties(device).total_memory
        row_bytes = _BYTES_IN_A_FORWARD * self.model.widest_activation
        rows = math.ceil(_SHARE_FOR_A_FORWARD * capacity / row_bytes)
        batches = self._resident or batches_in_order(cache, device, min(rows, _MAX_GPU_ROWS))
        if cache.nbytes <= _SHARE_FOR_ROWS * capacity:
            batches = self._resident = list(batches)
        return batches

    def measure(self, *, quick: bool = False) -> Metrics:
        """Return the model's metrics on the validation rows. `quick` takes the precision of a step."""
        precision = self.model.training_precision if quick else nullcontext
        return self.task.evaluate(self.model, self.validation_batches(), self.data.ranks, precision)

    def evaluate(self, training_loss: float = math.nan) -> EvalResult:
        """Judge the moving average of the weights, and tell the callbacks."""
        result = {"epoch": self.state.rows_seen / self.data.rows}
        result[f"training_{self.task.loss_name}"] = training_loss
        self._step.loss_sum.zero_()
        self.state.loss_rows = 0
        with self.optimizer.averaged():
            result |= self.measure(quick=True)
            result = {name: value for name, value in result.items() if name.split("/")[-1] not in _COUNTS}
            self.state.history.append(result)
            for callback in self.callbacks:
                callback.on_evaluation(self, dict(result))
        return result

    def judging(self, model: Model) -> "Trainer":
        """Return a twin that measures another model. It must take no step."""
        twin = copy.copy(self)
        twin.model = model.to(self.model.device)
        return twin

    def loss_of(self, model: Model) -> float:
        return self.judging(model).measure()[self.task.loss_name]

    def embedding_state_bytes(self) -> int:
        """Return the bytes of the embeddings, their average, their best copy and the optimizer's state."""
        name = next(name for name in self.optimizer.weights if name not in self.optimizer.dense)
        groups = self.optimizer.state_groups()
        copies = (
            group[name] for group in (self.optimizer.weights, groups["average"], self._best) if name in group
        )
        return sum(tensor.nbytes for tensor in (*copies, *groups[f"optimizer.{name}"].values()))

    def keep_best_weights(self) -> None:
        """Remember the weights that the model has, as those which `fit` is to end on."""
        self._best.clear()  # first, so that no more than one copy is held
        self._best = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}

    def checkpoint(self) -> tuple[list[dict[str, Any]], Groups]:
        """Return each rank's state, and the tensors, which all share."""
        self._loss_sum()
        state = dataclasses.asdict(self.state) | {"loss_sum": float(self._step.loss_sum)}
        groups = {"model": self.model.state_dict(), "best": self._best} | self.optimizer.state_groups()
        return self.data.ranks.all_gather_object(state), groups

    def restore(self, states: list[dict[str, Any]], groups: Groups) -> None:
        """Go on from a checkpoint, of whose tensors the model was built."""
        ranks = self.data.ranks
        state = dict(states[ranks.rank % len(states)])
        if len(states) != ranks.size:
            logger.info(f"it ran on {len(states)} ranks, so this epoch begins again, and no row is missed")
            state["epoch"] = state["rows_seen"] // self.data.rows
            state["shuffle_state"] = np.random.default_rng([state["step"], ranks.rank]).bit_generator.state
            state |= {"rows_seen": state["epoch"] * self.data.rows, "loss_rows": 0, "loss_sum": 0}
        self._step.loss_sum.fill_(state.pop("loss_sum"))
        self.state = TrainerState(**state)
        if self.state.rows_seen >= self.config.epochs * self.data.rows:
            raise InputError(f"the checkpoint is past {setting('epochs', self.config.epochs)} already")
        self.optimizer.load_state_groups(groups)
        self._best = {name: tensor.to(self.model.device) for name, tensor in groups.get("best", {}).items()}
