import json
import re

import pytest

from tests.support import ROOT, run_python


def kernel_names(arch):
    source = "".join(path.read_text() for path in (ROOT / "src/hashweave/backends/cuda").glob("*.py"))
    names = re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)
    return {name for name in names if arch == 90 or not name.endswith("_tma_kernel")}


@pytest.mark.parametrize(
    ("arch", "kilobytes", "scope"),
    [
        ("gfx942", 64, "few"),
        pytest.param("gfx942", 64, "all", marks=pytest.mark.slow),
        pytest.param(75, 64, "products", marks=pytest.mark.slow),
        pytest.param(86, 99, "products", marks=pytest.mark.slow),
    ],
)
def test_kernels_fit_gpus_with_little_shared_memory(arch, kilobytes, scope):
    pytest.importorskip("triton")
    code = f"from tests.backends.compile_for_gpu import *; print_shared_bytes({arch!r}, {scope!r})"
    result = run_python(code, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr
    sizes = json.loads(result.stdout)
    products = {"multiply_kernel", "interact_kernel", "interaction_gradients_kernel"}
    assert set(sizes) >= (kernel_names(arch) if scope == "all" else products)
    assert max(sizes.values()) <= kilobytes * 1024, sizes


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_triton_kernel_compiles(capability):
    pytest.importorskip("triton")
    code = f"from tests.backends.compile_for_gpu import print_ptx; print_ptx({capability})"
    result = run_python(code, TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr
    ptx = json.loads(result.stdout)

    assert set(ptx) == kernel_names(capability)
    assert all(f".target sm_{capability}" in variant for variants in ptx.values() for variant in variants)
    # Speed rests on these, and a small edit can lose them.
    of_blocks, of_bags = ptx["gather_kernel"][:2]
    assert all(re.search(r"ld\.global\S*\.v4\.b32", variant) for variant in (of_blocks, of_bags))
    assert "__assertfail" in of_bags
    assert re.search(r"st\.global\S*\.v4\.b32", ptx["step_kernel"][0])
    if capability == 90:
        assert re.search(r"(atom|red)\.global\.gpu\.relaxed\.add\.v4\.f32", ptx["scatter_kernel"][0])
