import pyarrow as pa
import pyarrow.parquet
import pytest

from hashweave.data.sources import lines


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes as they are, and a dict of columns as Parquet."""

    def write_file(content, name="rows"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pyarrow.parquet.write_table(pa.table(content), path, row_group_size=2)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(params=[1, 7, 2**22])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", request.param)
