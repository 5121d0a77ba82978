import pytest

from tests.cli.conftest import hashweave  # noqa: F401


@pytest.fixture(autouse=True)
def in_an_empty_folder(hashweave):  # noqa: F811
    """With no plots, which take longer than these fits."""
