"""Each public callable has a Google-style docstring, whose example runs with `torch` and `hw` given."""

import doctest
import inspect
import re

import pytest
import torch

import hashweave as hw
from tests.support import ROOT


def exported(module):
    """Yield the name and value of each function and class in `__all__`, and in that of its modules."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value)
        elif callable(value):
            yield f"{module.__name__}.{name}", value


def is_ours(value):
    return (getattr(value, "__module__", None) or "").split(".")[0] == "hashweave"


def members(kind):
    """Yield the name and function of each public method and property that our code gives a class."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        for attribute in ("fget", "func", "__func__"):  # of a property, a cached one, or a class method
            member = getattr(member, attribute, member)
        if not name.startswith("_") and inspect.isfunction(member) and is_ours(member):
            yield name, member


PUBLIC = dict(exported(hw))
METHODS = {
    f"{owner}.{name}": method
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, method in members(kind)
}


def section(docstring, title):
    """Return the indented text under a heading such as `Args:`, or an empty string."""
    match = re.search(rf"^{title}:\n((?:(?:    .*)?\n)+)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


def faults(value, needs_example):
    """Return what the docstring lacks. An inherited docstring does not count."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    if not docstring:
        return ["a docstring"]
    documented = re.findall(r"^    \*{0,2}(\w+): \S", section(docstring, "Args"), re.MULTILINE)
    arguments = [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]
    found = [f"argument {name}" for name in arguments if name not in documented]
    found += [f"no such argument as {name}" for name in documented if name not in arguments]
    if needs_example and ">>> " not in section(docstring, "Examples"):
        found.append("an example")
    return found


def test_the_walk_reaches_modules_classes_and_inherited_methods():
    assert {"hashweave.compress", "hashweave.nn.HashedLinear", "hashweave.functional.embedding"} <= set(
        PUBLIC
    )
    assert {"hashweave.optim.SGD.step_in_backward", "hashweave.nn.HashedEmbedding.scale"} <= set(METHODS)
    assert "hashweave.nn.HashedEmbedding.to" not in METHODS


def test_faults_are_found():
    def undocumented(first):
        return first

    def partial(first, second):
        """Add two numbers.

        Args:
            first: A number.
            third: Another.
        """
        return first + second

    assert faults(undocumented, False) == ["a docstring"]
    assert faults(partial, True) == ["argument second", "no such argument as third", "an example"]


def test_docstrings_are_complete():
    found = {name: faults(value, name in PUBLIC) for name, value in (PUBLIC | METHODS).items()}
    assert {name: lacks for name, lacks in found.items() if lacks} == {}


def with_examples():
    """Return a name for each docstring that has an example. Several classes may inherit one method."""
    names = {value: name for name, value in (PUBLIC | METHODS).items() if ">>> " in (value.__doc__ or "")}
    return sorted(names.values())


@pytest.mark.parametrize("name", with_examples())
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.cleandoc((PUBLIC | METHODS)[name].__doc__)
    for module in re.findall(r">>> (?:import|from) (transformers|torchrec)\b", docstring):
        pytest.importorskip(module)
    test = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "hw": hw}, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with hw.backend("reference"):  # each new shape would take seconds to compile, and other tests cover that
        result = runner.run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def test_the_reference_lists_every_public_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert set(PUBLIC) <= set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
