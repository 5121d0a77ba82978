import pytest
import torch

import hashweave as hw
from hashweave.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [("100kB", 100_000), ("1.69MB", 1_690_000), ("2 KiB", 2048), ("1gib", 2**30), ("17", 17), (64, 64)],
)
def test_sizes_are_bytes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "MB", "-1MB", "1M", "1e3", "1,5MB", "0kB", 0, 1.5, True])
def test_bad_sizes(size):
    with pytest.raises((TypeError, ValueError), match="size"):
        parse_size(size)


def test_format_size():
    assert list(map(format_size, [16, 100_000, 999_999, 2_160_804_928])) == [
        "16 B",
        "100 kB",
        "1 MB",
        "2.16 GB",
    ]


def test_shape_never_exceeds_the_size():
    assert hw.Memory(1003).weight.shape == (250,)
    assert hw.Memory("1kB", width=16, dtype=torch.bfloat16).weight.shape == (31, 16)
    assert hw.Memory(numel=32, width=4).weight.shape == (8, 4)


def test_initial_spread():
    assert hw.Memory("1MB").weight.std().item() == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either a size"),
        ({"size": 8, "numel": 2}, "not both"),
        ({"size": 3}, "cannot hold"),
        ({"numel": 10, "width": 4}, "not a multiple"),
        ({"numel": 8, "dtype": torch.int8}, "dtype must be float32"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hw.Memory(**arguments)
