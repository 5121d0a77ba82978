"""One training step: the forward, the loss, the backward, the ranks' average and the optimizer."""

import torch
from torch import Tensor

from hashweave._compat import CAN_SUBCLASS_COO
from hashweave.config import TrainConfig
from hashweave.data.batch import Batch
from hashweave.distributed import ALONE, Ranks
from hashweave.models.base import Model
from hashweave.ops.sparse_gradient import outside_ddp
from hashweave.optim.replicas import average_over_ranks
from hashweave.tasks import task_for
from hashweave.tasks.base import Scored
from hashweave.training.cuda_graph import CudaGraphStep
from hashweave.training.optimizers import OPTIMIZERS


class TrainStep:
    """`rows` is the count in an epoch. Each row's weight is divided by `mean_weight`."""

    def __init__(
        self, model: Model, config: TrainConfig, rows: int, mean_weight: float = 1.0, ranks: Ranks = ALONE
    ) -> None:
        assert config.batch_size is not None
        self.model = model
        self.optimizer = OPTIMIZERS[config.optimizer](model, config, rows)
        self.loss_sum = torch.zeros((), device=model.device)  # seldom read, so that a GPU is not stalled
        self._task = task_for(model.schema)
        self._loss_grad = torch.ones_like(self.loss_sum) / (config.batch_size // ranks.size)
        self._mean_weight = mean_weight
        self._ranks = ranks
        self._graph = None
        # Summing a plain COO gradient waits for the GPU, which a graph cannot.
        if model.device.type == "cuda" and model.is_capturable and ranks.size == 1 and CAN_SUBCLASS_COO:
            self._graph = CudaGraphStep(config.batch_size, model.device)

    def _descend(self, batch: Batch) -> None:
        weights = batch.weights
        if self._mean_weight != 1:
            weights = (weights.double() / self._mean_weight).float()

        def backward(logits: Tensor, rows: slice | Tensor) -> Tensor:
            loss = self._task.loss(Scored(logits, batch.labels[rows], weights[rows]))
            loss.backward(self._loss_grad)  # a short last batch weighs less
            return loss.detach()

        self.optimizer.zero_grad()
        with outside_ddp(self.model.embedding_weight):
            self.loss_sum += self.model.backpropagate(batch.inputs(), backward)
        if self._ranks.size > 1:
            average_over_ranks(list(self.model.parameters()), self.model.embedding_weight)
        self.optimizer.step()

    def __call__(self, batch: Batch, number: int) -> None:
        """Steps are numbered from 1."""
        if self._graph is None:
            self._descend(batch)
        else:
            self._graph.run(self._descend, batch)
        self.optimizer.after_step(number)
