"""A whole training step in torch alone, over FBGEMM, and in TorchRec, on full tables."""

import warnings
from dataclasses import dataclass
from itertools import pairwise

import torch
from contenders import LEARNING_RATE, Contender, WrongResultError, require_close, require_close_in_norm
from timing import captured
from torch import Tensor, nn
from torch.nn import functional
from workloads import Workload

NUMBERS, CROSS_LAYERS, CROSS_RANK = 13, 2, 64


@dataclass(frozen=True)
class Setting:
    network: str
    ids: Workload
    bottom: tuple[int, ...]
    top: tuple[int, ...]


Example = tuple[Tensor, Tensor, Tensor]  # numbers [batch, 13], ids [batch, tables] and labels [batch]


def _rounded_up(width: int, step: int) -> int:
    return width + -width % step


def _relu_layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


class PlainNetwork(nn.Module):
    """Gives the mean loss. Widths are padded to multiples of `step`."""

    def __init__(self, setting: Setting, step: int) -> None:
        super().__init__()
        count, dim, self.inputs = len(setting.ids.tables), setting.ids.dim, _rounded_up(NUMBERS, step)
        self.is_dlrm = setting.network == "dlrm"
        if self.is_dlrm:
            self.bottom = _relu_layers(self.inputs, *setting.bottom, dim)
            self.register_buffer("pairs", torch.tril_indices(count + 1, count + 1, -1))
            self.width = _rounded_up(dim + count * (count + 1) // 2, step)
        else:
            self.width = width = self.inputs + count * dim
            self.cross = nn.ModuleList(
                nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
                for _ in range(CROSS_LAYERS)
            )
            self.cross_head = nn.Linear(width, step, bias=False)
        self.top, self.head = _relu_layers(self.width, *setting.top), nn.Linear(setting.top[-1], step)

    def forward(self, numbers: Tensor, vectors: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.autocast(
            numbers.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False
        ):
            numbers, vectors = (
                functional.pad(numbers, (0, self.inputs - NUMBERS)).to(dtype),
                vectors.to(dtype),
            )
            if self.is_dlrm:
                dense = self.bottom(numbers)
                stacked = torch.cat([dense[:, None], vectors], 1)
                joined = torch.cat(
                    [dense, torch.bmm(stacked, stacked.mT)[:, self.pairs[0], self.pairs[1]]], 1
                )
                logits = self.head(self.top(functional.pad(joined, (0, self.width - joined.shape[1]))))
            else:
                crossed = first = torch.cat([numbers, vectors.flatten(1)], 1)
                for layer in self.cross:
                    crossed = torch.addcmul(crossed, first, layer(crossed))
                logits = self.cross_head(crossed) + self.head(self.top(first))
        return functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)


class TorchEager(Contender):
    """A table for each feature, with sparse gradients. The tables are views of one, which rivals share."""

    name, width_step = "torch, eager", 1

    def __init__(self, setting: Setting, examples: list[Example], table: Tensor) -> None:
        self.examples, self.table, sizes = (
            examples,
            table,
            torch.tensor(setting.ids.tables, device=table.device),
        )
        self.first_rows, self.dtype = (
            sizes.cumsum(0) - sizes,
            torch.bfloat16 if table.is_cuda else torch.float32,
        )
        self.network = PlainNetwork(setting, self.width_step).to(table.device)
        self.tables = [nn.Parameter(part) for part in table.split(setting.ids.tables)]
        self.optimizer = torch.optim.SGD([*self.network.parameters(), *self.tables], LEARNING_RATE)

    def step(self, batch: int) -> None:
        numbers, ids, labels = self.examples[batch]
        self.optimizer.zero_grad()
        vectors = [functional.embedding(*pair, sparse=True) for pair in zip(ids.T, self.tables, strict=True)]
        self.network(numbers, torch.stack(vectors, 1), labels, self.dtype).backward()
        self.optimizer.step()

    def check(self) -> None:
        (numbers, ids, labels), weights = self.examples[0], list(self.network.parameters())
        loss = self.network(numbers, self.table[ids + self.first_rows], labels, torch.float32)
        expected = torch.autograd.grad(loss, weights)
        self.step(0)
        require_close_in_norm([weight.grad for weight in weights], expected, self.dtype)


class TorchAtItsBest(TorchEager):
    """One table that is updated in place, padded widths, torch.compile, and a CUDA graph of it all."""

    name, width_step = "torch, at its best", 8

    def __init__(self, setting: Setting, examples: list[Example], table: Tensor) -> None:
        super().__init__(setting, examples, table)
        self.held, self.compiled = (
            [part.clone() for part in examples[0]],
            torch.compile(self.network, dynamic=False),
        )
        self.look_up = torch.compile(lambda rows: table[rows].to(self.dtype), dynamic=False)
        self.graph = captured(self.run)

    def run(self) -> None:
        numbers, ids, labels = self.held
        self.optimizer.zero_grad()
        vectors = self.look_up(rows := ids + self.first_rows).requires_grad_()
        self.compiled(numbers, vectors, labels, self.dtype).backward()
        self.table.index_add_(0, rows.flatten(), vectors.grad.flatten(0, 1).float(), alpha=-LEARNING_RATE)
        self.optimizer.step()

    def step(self, batch: int) -> None:
        torch._foreach_copy_(self.held, self.examples[batch])
        self.graph.replay()


class Fbgemm(Contender):
    """FBGEMM's tables in float16, with its fused SGD, under torch's best dense half. One graph holds both."""

    name = "FBGEMM under torch's best"

    def __init__(self, setting: Setting, examples: list[Example], table: Tensor) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        warnings.filterwarnings("ignore", "TBE B200 optimization")  # which it gives at each backward
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, setting.ids.dim, *place) for rows in setting.ids.tables],
            optimizer=tbe.OptimType.EXACT_SGD,
            learning_rate=LEARNING_RATE,
            weights_precision=tbe.SparseType.FP16,
            output_dtype=tbe.SparseType.BF16,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,  # its check took 0.39 ms of a big step on an H200
        )
        self.tables = self.layer.split_embedding_weights()
        for weights, part in zip(self.tables, table.split(setting.ids.tables), strict=True):
            weights.copy_(part)
        self.examples = [(numbers, ids.T.contiguous(), labels) for numbers, ids, labels in examples]
        self.held = [part.clone() for part in self.examples[0]]
        self.offsets = setting.ids.offsets(table.device)
        self.network = PlainNetwork(setting, TorchAtItsBest.width_step).to(table.device)
        self.compiled = torch.compile(self.network, dynamic=False)
        self.optimizer = torch.optim.SGD(self.network.parameters(), LEARNING_RATE)
        self.graph = captured(self.run)

    def run(self) -> None:
        numbers, ids, labels = self.held
        self.optimizer.zero_grad()
        vectors = self.layer(ids.flatten(), self.offsets).unflatten(1, (len(ids), -1))
        self.compiled(numbers, vectors, labels, torch.bfloat16).backward()
        self.optimizer.step()

    def step(self, batch: int) -> None:
        torch._foreach_copy_(self.held, self.examples[batch])
        self.graph.replay()

    def check(self) -> None:
        numbers, ids, labels = self.examples[1]
        weights = list(self.network.parameters())
        vectors = torch.stack([table[rows] for table, rows in zip(self.tables, ids, strict=True)], 1)
        expected = torch.autograd.grad(self.network(numbers, vectors, labels, torch.float32), weights)
        before = self.tables[0].clone()
        self.step(1)
        require_close_in_norm([weight.grad for weight in weights], expected, torch.bfloat16)
        if torch.equal(self.tables[0], before):
            raise WrongResultError("FBGEMM's step changed no weight of its first table")


class MatmulsAlone(Contender):
    """The floor: the three products of each padded layer, and nothing between them."""

    name = "Its matmuls alone"

    def __init__(self, setting: Setting, examples: list[Example], table: Tensor) -> None:
        dtype, rows = torch.bfloat16 if table.is_cuda else torch.float32, setting.ids.batch
        shapes = [weight.shape for weight in PlainNetwork(setting, 8).parameters() if weight.dim() == 2]
        self.layers = [
            [
                table.new_empty(shape, dtype=dtype).normal_()
                for shape in ((outs, ins), (rows, ins), (rows, outs))
            ]
            for outs, ins in shapes
        ]
        self.replay = captured(self.run).replay if table.is_cuda else self.run

    def run(self) -> None:
        self.results = [
            (inputs @ weight.T, grad @ weight, grad.T @ inputs) for weight, inputs, grad in self.layers
        ]

    def step(self, batch: int) -> None:
        self.replay()

    def check(self) -> None:
        self.step(0)
        for (weight, inputs, _), (output, *_) in zip(self.layers, self.results, strict=True):
            require_close("a product", output[:64], inputs[:64].double() @ weight.double().T, 2**-6)


class TorchRec(Contender):
    """Its own DLRM, on FBGEMM's table-batched embedding with a fused SGD."""

    name = "TorchRec"

    def __init__(self, setting: Setting, examples: list[Example], table: Tensor) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torchrec
            from torchrec.models.dlrm import DLRM
            from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

        dim, names = setting.ids.dim, [f"C{index}" for index in range(len(setting.ids.tables))]
        configs = [
            torchrec.EmbeddingBagConfig(rows, dim, name=name, feature_names=[name])
            for name, rows in zip(names, setting.ids.tables, strict=True)
        ]
        tables = FusedEmbeddingBagCollection(
            configs, torch.optim.SGD, {"lr": LEARNING_RATE}, device=table.device
        )
        self.model = DLRM(tables, NUMBERS, [*setting.bottom, dim], [*setting.top, 1])
        self.tables = [tables.state_dict()[f"embedding_bags.{name}.weight"] for name in names]
        dense = [*self.model.dense_arch.parameters(), *self.model.over_arch.parameters()]
        self.optimizer, self.first_ids = torch.optim.SGD(dense, LEARNING_RATE), examples[0][1]
        ones = torch.ones(self.first_ids.numel(), dtype=torch.int64)
        self.examples = [
            (numbers, torchrec.KeyedJaggedTensor(names, ids.T.flatten(), lengths=ones), labels)
            for numbers, ids, labels in examples
        ]

    def step(self, batch: int) -> None:
        numbers, ids, labels = self.examples[batch]
        self.optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(self.model(numbers, ids)[:, 0], labels).backward()
        self.optimizer.step()

    def check(self) -> None:
        rows = torch.stack([table[ids] for table, ids in zip(self.tables, self.first_ids.T, strict=True)], 1)
        require_close("the vectors", self.model.sparse_arch(self.examples[0][1]).detach(), rows)
