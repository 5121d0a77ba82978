"""Run by torchrun. Each rank steps in its backward, and compares with one process on the joined batch."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import hashweave as hw
from hashweave.backends.rows import RowGradient
from hashweave.optim import replicas
from tests.optim.support import ADAMW, MOMENTUM, ROWWISE, SGD, everything
from tests.support import exit_rank

BACKEND, DEVICE = sys.argv[1:]


class Model(torch.nn.Module):
    def __init__(self, numel):
        super().__init__()
        self.bag = hw.nn.HashedEmbeddingBag(hw.Memory(numel=numel), 16, sparse=True)
        self.wide = hw.nn.IndexLinear(50, 16)
        self.top = torch.nn.Linear(16, 1)

    def forward(self, ids):
        offsets = torch.arange(len(ids), device=ids.device) * 3
        wide = self.wide(ids.flatten(), torch.ones(ids.numel(), device=ids.device), offsets)
        return (self.top(self.bag(ids) + wide) - 1).square().sum()


def batches_of(step):
    """Each rank's. Their sizes differ, and at step 1 the last is empty."""
    generator = torch.Generator().manual_seed(step)
    sizes = [5 + 2 * rank for rank in range(dist.get_world_size())]
    sizes[-1] *= step != 1
    return [torch.randint(50, (size, 3), generator=generator).to(DEVICE) for size in sizes]


@contextlib.contextmanager
def bytes_given(counts):
    """Notes the bytes of each tensor that this rank gives to a collective."""
    gather = dist.all_gather
    reduce = dist.all_reduce

    def all_gather(parts, tensor, *others):
        counts.append(tensor.nbytes)
        return gather(parts, tensor, *others)

    def all_reduce(tensor, *others, **settings):
        counts.append(tensor.nbytes)
        return reduce(tensor, *others, **settings)

    with mock.patch.object(dist, "all_gather", all_gather), mock.patch.object(dist, "all_reduce", all_reduce):
        yield


def assert_identical_on_all_ranks(optimizer, parameters):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, everything(optimizer, parameters))
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def check_training(kind, numel, enrols_first):
    torch.manual_seed(dist.get_rank())  # DDP copies the first rank's weights
    model = Model(numel).to(DEVICE)
    optimizer = kind(model.parameters())
    if enrols_first:
        optimizer.step_in_backward(model.bag), optimizer.step_in_backward(model.wide)
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, allreduce_hook)  # which shows DDP's own traffic to `bytes_given`
    if not enrols_first:
        optimizer.step_in_backward(ddp)
    alone = copy.deepcopy(model)
    alone_optimizer = kind(alone.parameters())
    for step in range(3):
        batches = batches_of(step)
        counts = []
        with bytes_given(counts):
            ddp(batches[dist.get_rank()]).backward()
        optimizer.step()
        assert model.bag.memory.weight.grad is None
        optimizer.zero_grad()
        with hw.backend("reference"):
            (alone(torch.cat(batches)) / len(batches)).backward()
            alone_optimizer.step()
        alone_optimizer.zero_grad()
        assert_identical_on_all_ranks(optimizer, list(model.parameters()))
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()), rtol=1e-4, atol=1e-5)
    assert model.top.weight.nbytes + model.top.bias.nbytes in counts  # the hook is still there
    return counts


def check_traffic_follows_the_smaller_form():
    for kind, enrols_first in ((ROWWISE, True), (ADAMW, False)):
        assert sum(check_training(kind, 10**6, enrols_first)) < 8000
    counts = check_training(MOMENTUM, 64, enrols_first=False)
    assert 4 * 64 in counts or dist.get_world_size() == 1


def check_low_bits_and_a_model_of_embeddings_alone():
    torch.manual_seed(dist.get_rank())
    layer = hw.nn.HashedEmbeddingBag(hw.Memory("40kB", device=DEVICE), 16)
    optimizer = SGD(layer.parameters())
    ddp = DistributedDataParallel(optimizer.to_bfloat16(layer))
    handle = optimizer.step_in_backward(layer)
    for step in range(4):
        if step == 2:
            handle.remove()
        ddp(batches_of(step)[dist.get_rank()]).sum().backward()
        assert (layer.memory.weight.grad is None) == (step < 2)
        optimizer.step()
        optimizer.zero_grad()
        assert_identical_on_all_ranks(optimizer, [layer.memory.weight])


def check_changes_in_the_middle_of_a_run():
    """None of them may leave a parameter that nobody averages."""
    for change in ("enrol", "remove", "thaw", "copy"):
        layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=64), 16)
        model = torch.nn.Sequential(layer, torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)).to(DEVICE)
        is_static = change in ("enrol", "remove")
        ddp = DistributedDataParallel(model, static_graph=is_static, find_unused_parameters=change == "thaw")
        optimizer = SGD(model.parameters())
        handle = None if change == "enrol" else optimizer.step_in_backward(layer)
        model[1].requires_grad_(change != "thaw")
        for step in range(2, 7):
            if step == 4 and change == "enrol":
                optimizer.step_in_backward(layer)
            elif step == 4 and change == "remove":
                handle.remove()
            elif step == 4 and change == "thaw":
                model.requires_grad_()
            elif step == 4:
                ddp = copy.deepcopy(ddp)
                optimizer = SGD(ddp.parameters())
            ddp(batches_of(step)[dist.get_rank()]).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_identical_on_all_ranks(optimizer, list(ddp.parameters()))


def enrolled_without_ddp():
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        layer = hw.nn.HashedEmbeddingBag(hw.Memory(numel=64, device=DEVICE), 16)
        start = layer.memory.weight.detach().clone()
        optimizer = SGD(layer.parameters())
        optimizer.step_in_backward(layer)
        yield layer, optimizer, start


def check_replicas_must_start_alike():
    (alike, optimizer, start), (unlike, _, unlike_start) = enrolled_without_ddp()
    ids = batches_of(0)[dist.get_rank()]
    alike(ids).sum().backward()
    assert not torch.equal(alike.memory.weight, start)
    assert_identical_on_all_ranks(optimizer, [alike.memory.weight])
    with pytest.raises(RuntimeError, match="their weights differ"):
        unlike(ids).sum().backward()
    assert torch.equal(unlike.memory.weight, unlike_start)
    limited = hw.nn.Embedding(5, 4, max_norm=1)
    with pytest.raises(RuntimeError, match="max_norm"):
        SGD(limited.parameters()).step_in_backward(limited)


def check_collectives_of_one_rank():
    """A lone rank skips the exchange, so this makes it: by rows, whole, and for a dense gradient."""
    parameters = [torch.ones(shape, device=DEVICE) for shape in ((100, 8), (3, 1), (5,))]
    indices = torch.tensor([2, 0, -1, 1], device=DEVICE)
    gradients = [RowGradient(torch.rand(4, width, device=DEVICE), indices) for width in (8, 1)]
    kernels = [hw.backends.kernels_beside(parameter) for parameter in parameters]
    assert replicas.are_replicas(parameters, None)
    replicas.broadcast_from_first([torch.ones(3, dtype=torch.int16, device=DEVICE)], None)
    averages = replicas.average_gradients(parameters, [*gradients, parameters[2]], None, kernels)
    for average, gradient in zip(averages, gradients, strict=False):
        assert torch.equal(average.values[:3], gradient.values[[1, 3, 0]])
    assert torch.equal(averages[2], parameters[2])


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(BACKEND)
    check_traffic_follows_the_smaller_form()
    check_low_bits_and_a_model_of_embeddings_alone()
    if dist.get_world_size() > 1:
        check_replicas_must_start_alike()
        check_changes_in_the_middle_of_a_run()
    else:
        check_collectives_of_one_rank()
    exit_rank()
