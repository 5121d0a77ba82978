"""Trains each kind of layer. `main` does so in a process where hashweave sees no private name of torch.

torch needs those names itself, so they are hidden in the one module through which hashweave finds them.
"""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

IDS = torch.tensor([[1, 2], [3, 4], [5, 1]])
ROW = (torch.tensor([0, 2]), torch.tensor([2.0, -1.0]), torch.tensor([0]))


def hide_private_names():
    def is_hidden(name):
        return name == "profile_hook_step" or (name.startswith("_") and not name.endswith("__"))

    def import_module(name):
        if any(map(is_hidden, name.split("."))):
            raise ImportError(name)
        return importlib.import_module(name)

    path = Path(__file__).parent.parent / "src/hashweave/_compat/names.py"
    spec = importlib.util.spec_from_file_location("hashweave._compat.names", path)
    names = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(names)
    names.getattr = lambda owner, name, default: default if is_hidden(name) else getattr(owner, name, default)
    names.hasattr = lambda owner, name: not is_hidden(name) and hasattr(owner, name)
    names.importlib = type("Importer", (), {"import_module": import_module})
    sys.modules[spec.name] = names


def trained(model, loss, kind):
    hook_calls = []
    optimizer = kind(model.parameters(), lr=0.001)
    optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
    for _ in range(4):  # from the third, a call may reuse an earlier one's launch
        optimizer.zero_grad()
        loss().sin().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return [loss(), torch.tensor(len(hook_calls)), *(value.detach() for value in model.parameters())]


def results():
    import hashweave as hw
    from tests.nn.support import EveryKind

    hashed = EveryKind(0)
    sparse = hw.nn.HashedEmbeddingBag(hw.Memory(numel=1024), 8, sparse=True)
    plain = torch.nn.ModuleList([hw.nn.Embedding(6, 8), hw.nn.LinearReLU(2, 8)])
    linear = hw.nn.IndexLinear(3, 1, normalize=True)
    interact = hw.nn.DotInteraction()
    return [
        trained(hashed, lambda: hashed(IDS), hw.optim.SGD),
        trained(sparse, lambda: sparse(IDS), hw.optim.RowwiseAdagrad),
        trained(plain, lambda: interact(plain[1](IDS.float()), plain[0](IDS)), hw.optim.AdamW),
        trained(linear, lambda: linear(*ROW), hw.optim.Adagrad),
    ]


def check_transforms_are_noticed(hw):
    plain = hw.nn.Embedding(6, 8)
    assert torch.equal(torch.vmap(plain)(IDS), plain.weight[IDS])
    weight = torch.ones(64)
    scheme = hw.schemes.Robe(seed=0)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda memory: hw.functional.embedding(IDS, memory, 8, scheme=scheme).sum())(weight)
    assert not hw._compat.is_forward_ad_active()
    with forward_ad.dual_level():
        assert hw._compat.is_forward_ad_active()


def check_gradient_hooks_are_noticed(hw):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 40))
    model[0].weight.register_hook(lambda grad: grad)
    report = hw.compress(model, "9kB")
    assert "gradient hooks" in report.skipped["0"]
    assert list(report.replaced) == ["1"]


def check_features_without_a_public_way_raise(hw):
    layer = hw.nn.IndexLinear(3, 1, normalize=True)
    optimizer = hw.optim.SGD(layer.parameters())
    keys, values, offsets = ROW
    for call in (
        lambda: optimizer.step_in_backward(layer),
        lambda: optimizer.to_bfloat16(layer),
        lambda: checkpoint(layer, *ROW, use_reentrant=False),
        lambda: checkpoint(layer, keys, values.clone().requires_grad_(), offsets, use_reentrant=True),
        lambda: torch.func.functional_call(layer, {}, ROW),
    ):
        with pytest.raises(RuntimeError, match="no longer has"):
            call()
    assert torch.func.functional_call(torch.nn.Identity(), {}, IDS) is IDS


def main(expected_path):
    hide_private_names()
    import hashweave as hw

    assert not hw._compat.CAN_DEFER_TO_END_OF_BACKWARD
    torch.testing.assert_close(results(), torch.load(expected_path))
    check_transforms_are_noticed(hw)
    check_gradient_hooks_are_noticed(hw)
    check_features_without_a_public_way_raise(hw)
