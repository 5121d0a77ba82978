"""Private names of torch and Triton stay inside `_compat`, and hashweave works without them."""

import ast
import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from hashweave import _compat
from hashweave._compat import tensors
from tests.support import ROOT, run_python
from tests.without_private_names import results

PACKAGE = ROOT / "src/hashweave"
NAMED_TUPLE_METHODS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
NUMBA_NAMES = {"_cache"}
TRANSFORMERS_NAMES = {"_from_config", "_hf_peft_config_loaded", "_init_weights", "_keys_to_ignore_on_save"}
# A method that a user's module may have, by convention.
OPTIONAL_METHODS = {"_reset_parameters"}
# Our layers override these and call `super()`, which no other module can do for them.
OVERRIDDEN = {"_apply", "_load_from_state_dict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    """Return the functions, classes, variables and attributes of `self` that some code defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return names


def torch_members():
    optimizer = torch.optim.Optimizer
    owners = (torch.Tensor, torch.nn.Module(), optimizer, DistributedDataParallel)
    return {name for owner in owners for name in dir(owner)} | set(optimizer.__annotations__)


def private_uses(source, ours):
    """Return each use of a private name that hashweave does not define, or that torch defines too."""
    tree = ast.parse(source)
    local = defined_names(tree)
    allowed = (ours - torch_members()) | NAMED_TUPLE_METHODS | NUMBA_NAMES | TRANSFORMERS_NAMES
    allowed |= OPTIONAL_METHODS
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            is_use = any(re.match(r"(torch|triton)(\.\w+)*\._(?!_)", path) for path in paths)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_defined_here = owner in ("self", "super()") and node.attr in local
            is_on_torch = re.fullmatch(r"(torch|triton|tl|Tensor|_?aten|dist)(\.\w+)*", owner)
            is_use = is_on_torch or not (node.attr in allowed or is_defined_here)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            is_use = isinstance(name, str) and is_private(name) and name not in allowed
        else:
            text = node.value if isinstance(node, ast.Constant) else None
            is_use = isinstance(text, str) and re.match(r"(torch|triton)(\.\w+)*\._", text)
        if is_use:
            found.append(f"line {node.lineno}: {ast.unparse(node)}")
    return found


def sources(names):
    paths = [path for name in names for path in (PACKAGE / name, *(PACKAGE / name).rglob("*"))]
    return {path: path.read_text() for path in paths if path.suffix == ".py" and "_compat" not in path.parts}


def test_private_names_stand_only_in_compat():
    ours = set().union(*(defined_names(ast.parse(source)) for source in sources(["."]).values()))
    uses = {path: private_uses(source, ours) for path, source in sources(["."]).items()}
    assert len(uses) > 100
    assert {str(path): found for path, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "code",
    [
        "torch._foreach_add_(tensors, 1)",
        "from torch.utils._pytree import tree_leaves",
        "from torch.optim.optimizer import _global_optimizer_pre_hooks",
        "import triton._C",
        "grad._values()",
        "self._modules.get('memory')",
        "ddp._join_config",
        "getattr(module, '_is_fsdp_managed_module', False)",
        "sys.modules.get('torch._dynamo')",
    ],
)
def test_the_scan_finds_each_kind_of_use(code):
    assert private_uses(code, ours={"_values"})


def test_torch_still_has_the_methods_that_our_layers_override():
    assert set(vars(torch.nn.Module)) >= OVERRIDDEN


def test_the_library_gives_the_same_numbers_without_private_names(tmp_path):
    path = tmp_path / "expected.pt"
    torch.save(results(), path)
    result = run_python("import sys, tests.without_private_names as t; t.main(sys.argv[1])", path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("is_hidden", [False, True])
def test_foreach_operators(monkeypatch, is_hidden):
    if is_hidden:
        monkeypatch.setattr(tensors, "_foreach_lerp", None)
    values = [torch.tensor([1.0, 2.0]), torch.tensor([4.0])]
    _compat.foreach_lerp_(values, [torch.full((2,), 5.0), torch.zeros(1)], 0.25)
    _compat.foreach_lerp_([], [], 0.25)
    assert [value.tolist() for value in values] == [[2.0, 2.75], [3.0]]
