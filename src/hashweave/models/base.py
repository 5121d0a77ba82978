"""What training and serving need of any model."""

import abc
import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hashweave.config import ModelConfig
from hashweave.data.batch import Inputs
from hashweave.data.rows import Rows
from hashweave.data.schema import Schema
from hashweave.data.splits import DatasetStats
from hashweave.errors import InputError, setting
from hashweave.resources import memory_limit
from hashweave.sizes import format_size

logger = logging.getLogger(__package__)
logger.addFilter(lambda record: "warmup" not in str(record.threadName))  # whose model is thrown away

# Takes logits, and the rows of the batch that they are of. Runs their backward and returns their loss.
Backward = Callable[[Tensor, slice | Tensor], Tensor]

MEMORY = "embeddings.memory.weight"
ADDRESSING = "embeddings._extra_state"
# The weights, their average and the best average; or the weights, Adagrad's sums and the best weights.
# An earlier model's weights, or the optimizer's state for each row, make up the rest.
TRAINING_COPIES = 4
_RANDOM_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "rand", "randn", "randint", "randperm")


class SeededInit(TorchFunctionMode):
    """Inside it, new layers draw their weights from a generator of their own. Torch's is left as it was."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seeded = {"generator": self._generator} if func.__name__ in _RANDOM_FUNCTIONS else {}
        return func(*args, **(kwargs or {}) | seeded)


class CapacityError(InputError):
    """A device cannot hold a training."""


def check_capacity(numel: int, device: torch.device) -> None:
    """Raise unless the device can hold what training needs for so many weights."""
    is_gpu = device.type == "cuda"
    capacity = torch.cuda.get_device_properties(device).total_memory if is_gpu else memory_limit()
    if capacity is not None and TRAINING_COPIES * 4 * numel > capacity:
        needed = f"training holds {TRAINING_COPIES} copies of {format_size(4 * numel)} of weights"
        raise CapacityError(f"{needed}, and {device} has {format_size(capacity)}. Lower {setting('budget')}")


def places_among(old: Iterable[str], new: Iterable[str], blocks: int = 1) -> Tensor:
    """Return where the old names stand among the new, in each of several blocks of those."""
    places = {name: place for place, name in enumerate(new)}
    first = torch.tensor([places[name] for name in old], dtype=torch.int64)
    return torch.cat([first + block * len(places) for block in range(blocks)])


class Model(torch.nn.Module, abc.ABC):
    """Maps `Inputs` to [rows] for one output, or else to [rows, outputs].

    `architecture` is a dataclass with all that rebuilding the model needs. The methods that raise here
    are for training, and a model that only arises from another needs few of them.
    """

    architecture_class: ClassVar[Any]
    min_batch_size: ClassVar[int]
    overfits_quickly: ClassVar[bool]  # on a few rows that it sees again and again

    def __init__(self, schema: Schema, architecture: Any, outputs: int) -> None:
        super().__init__()
        self.schema = schema
        self.architecture = architecture
        self.outputs = outputs
        self.record: dict[str, Any] = {}  # of its training
        self.training_state: dict[str, Tensor] = {}  # what only further training needs, on the CPU

    @classmethod
    def check(cls, config: ModelConfig, schema: Schema) -> None:
        """Raise if the settings do not suit the model or the columns."""
        raise NotImplementedError

    @classmethod
    def build(cls, config: ModelConfig, stats: DatasetStats, outputs: int, seed: int) -> "Model":
        """Return a new model on the CPU, sized to the data and the budget."""
        raise NotImplementedError

    @classmethod
    def training_defaults(
        cls, name: str, schema: Schema, entries: float, batch_size: int, steps: int
    ) -> dict[str, Any]:
        """Return fields of TrainConfig, for the model's name, a row's entries and an evaluation's steps."""
        raise NotImplementedError

    def extend(self, budget: int, stats: DatasetStats, seed: int) -> "Model":
        """Return this model, grown for the new columns and ids as far as the budget allows."""
        raise NotImplementedError

    def admit_held_out(self, budget: int, stats: DatasetStats, *, is_extended: bool) -> None:
        """Make room for the ids of the held-out rows, before those are learned."""

    @property
    @abc.abstractmethod
    def embedding_weight(self) -> Tensor:
        """The parameter that ids read. Its gradient is sparse."""

    @property
    def bias(self) -> Tensor:
        """Of the outputs."""
        raise NotImplementedError

    @property
    @abc.abstractmethod
    def embedding_bytes(self) -> int:
        """Every stored byte that depends on ids."""

    @property
    @abc.abstractmethod
    def widest_activation(self) -> int:
        """In elements for each row."""

    @abc.abstractmethod
    def are_unknown(self, ids: Tensor, features: Tensor) -> Tensor:
        """For each id and its table's index, tell whether nothing was learned of it. All are on the CPU."""

    @property
    def device(self) -> torch.device:
        return self.embedding_weight.device

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can hold its forward and backward."""
        return False

    @property
    def is_crowded(self) -> bool:
        """Whether ids have too few weights to keep out of each other's way."""
        return False

    def training_precision(self) -> AbstractContextManager[None]:
        """Return the context in which the forward of a training step runs."""
        return nullcontext()

    def backpropagate(self, inputs: Inputs, backward: Backward) -> Tensor:
        """Add a batch's gradients, and return its loss."""
        with self.training_precision():
            logits = self(*inputs)
        return backward(logits, slice(None))

    def squared_inputs(self, stream: Iterable[Rows]) -> Tensor:
        """For Adagrad: sum the squares of the values that each row of `embedding_weight` is multiplied by."""
        raise NotImplementedError

    @property
    def model_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored_state().values())

    def stored_state(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def load_stored_state(self, stored: dict[str, Tensor]) -> None:
        self.load_state_dict(stored, assign=True)

    def load_frozen(self, stored: dict[str, Tensor]) -> None:
        """Load a model that is only served. All that depends on ids stays in these very tensors."""
        self.load_stored_state(stored)

    def freeze_in_int8(self) -> None:
        """Round the weights that ids read to 8 bits, and from now on only serve."""
        raise NotImplementedError


def load_with_frozen_embeddings(model: Model, stored: dict[str, Tensor]) -> None:
    """Load a model whose `embeddings` are a hashed layer."""
    holder: Any = model
    layer = holder.embeddings
    layer._freeze(stored[MEMORY], stored[ADDRESSING])
    holder.embeddings = None
    # Copies, since a matmul's rounding and speed follow its weights' alignment.
    others = {name: tensor.clone() for name, tensor in stored.items() if name not in (MEMORY, ADDRESSING)}
    model.load_state_dict(others, assign=True)
    holder.embeddings = layer
