import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pytest

from hashweave.data.files import find_files
from hashweave.errors import InputError
from tests.data.support import CLEAN, assert_is_clean, ids_of, infer, logged, read


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("gzip", gzip.compress),
        ("zstd", lambda data: pa.compress(data, "zstd", asbytes=True)),
        ("bzip2", bz2.compress),
        ("xz", lzma.compress),
    ],
)
def test_compressed_files_are_read_whole_or_refused(write, name, compress):
    two_parts = compress(CLEAN[:25].encode()) + compress(CLEAN[25:].encode())
    assert_is_clean(read(write(two_parts)))
    with pytest.raises(InputError, match=f"damaged {name} file"):
        read(write(two_parts[:-5]), skip_bad_rows=True)


def test_folders_and_patterns(write, tmp_path, monkeypatch):
    for name in (
        "day_10.csv",
        "day_2.csv",
        "x/day_1",
        "README.md",
        "_metadata",
        ".hidden",
        "_temporary/day_3.csv",
    ):
        write(CLEAN, f"logs/{name}")
    write("", "logs/_SUCCESS")
    write(CLEAN, "odd[1].csv")
    monkeypatch.chdir(tmp_path)
    notes = []

    def found(*paths):
        with logged(notes):
            return [path.name for path in find_files(list(map(Path, paths)))]

    assert found("logs", "odd[1].csv") == ["day_2.csv", "day_10.csv", "day_1", "odd[1].csv"]
    assert notes == ["logs: passing over 'README.md', '_metadata'"]
    assert found("logs/*.csv") == ["day_2.csv", "day_10.csv"]
    assert found("**/day_1*") == ["day_10.csv", "day_1"]
    Path("empty").mkdir()
    for path, cause in {
        "*.tsv": "matches no file",
        "a.tsv": "does not exist",
        "empty": "no data files",
    }.items():
        with pytest.raises(InputError, match=cause):
            found(path)


def test_a_pattern_passes_over_what_a_folder_does(write, tmp_path):
    for name, content in {"part-0": CLEAN, "_SUCCESS": "", "README.md": "x", "_temporary/0": CLEAN}.items():
        write(content, f"logs/{name}")
    assert_is_clean(read(tmp_path / "logs/*"))


@pytest.mark.parametrize("content", ["label,price\n1,2.5\n", {"label": [1], "price": [2.5]}])
def test_folders_named_for_a_column_give_it(write, tmp_path, content):
    for value in ("007", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"):
        path = write(content, f"logs/year=2026/item={value}/part-0")
    schema = infer(tmp_path / "logs")
    assert schema.roles == {"label": "label", "price": "number", "item": "id"}
    assert read(tmp_path / "logs", schema).records["ids"][:, 0].tolist() == ids_of("007", "", "a/b")
    assert read(path.parent, schema).records["ids"][:, 0].tolist() == ids_of("")
    assert read(path, infer(path, numeric=["year"])).records["numbers"].tolist() == [[2.5, 2026]]
