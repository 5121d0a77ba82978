import ast
import subprocess
import sys

import pytest

from hashweave.cli import main
from tests.support import ROOT, run_examples, run_python

# A module may import only from its own rank and from later ones.
RANKS = [
    {"__main__", "__init__"},
    {"cli"},
    {"estimators"},
    {"serving"},
    {"training"},
    {"io"},
    {"tasks"},
    {"models"},
    {"data"},
    {"config", "distributed", "resources", "paths"},
    {"errors"},
    {"compat", "compression", "optim"},
    {"nn", "functional", "quantization"},
    {"ops"},
    {"backends"},
    {"schemes"},
    {"memory"},
    {"sizes", "pages", "terminal", "arguments", "version", "forks", "jit"},
    {"_compat"},
]


def test_imports_point_downward():
    rank = {name: index for index, names in enumerate(RANKS) for name in names}
    package = ROOT / "src/hashweave"
    for path in package.rglob("*.py"):
        own = rank[path.relative_to(package).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hashweave"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(rank[target] >= own for target in targets), f"{path} imports {targets}"


def test_import_loads_no_application_dependency_or_compiler():
    result = run_python("""
        import sys, torch
        before = set(sys.modules)
        import hashweave
        print(*{name.split(".")[0] for name in set(sys.modules) - before})
    """)
    assert result.returncode == 0, result.stderr
    assert not set(result.stdout.split()) & {
        "pyarrow",
        "matplotlib",
        "typer",
        "rich",
        "safetensors",
        "numba",
        "triton",
        "torchrec",
    }


@pytest.mark.parametrize(("absent", "warnings"), [("triton", 0), ("numba", 1)])
def test_works_without_a_compiler_and_warns_once_on_the_reference(absent, warnings):
    result = run_python(f"""
        import sys, warnings
        sys.modules["{absent}"] = None
        import torch, hashweave as hw
        warnings.simplefilter("always")
        layer = hw.nn.HashedEmbedding(hw.Memory("1kB"), 8)
        for _ in range(2):
            layer(torch.arange(3)).sum().backward()
        assert layer.memory.weight.grad.any()
    """)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("slow reference backend on cpu. Numba cannot be used") == warnings


PAGES = [page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize(
    "page",
    sorted(page.relative_to(ROOT) for page in PAGES if page.stem not in ("serving", "tutorial")),
    ids=str,
)
def test_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(ROOT / page)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"]])
def test_help_loads_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hashweave", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hashweave" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "pyarrow"}


def test_a_missing_option_is_a_usage_error(capsys):
    """Before 0.18, typer passes None for it under click 8.3."""
    with pytest.raises(SystemExit) as stop:
        main(["export", "model"])
    assert stop.value.code == 2
    assert "Missing option" in capsys.readouterr().err


def test_a_program_that_is_named_as_the_command_still_gets_every_name():
    result = run_python("""
        import sys
        sys.argv[0] = "hashweave"
        import hashweave
        assert "torch" not in sys.modules
        assert all(hasattr(hashweave, name) for name in hashweave.__all__) and not hasattr(hashweave, "other")
    """)
    assert result.returncode == 0, result.stderr
