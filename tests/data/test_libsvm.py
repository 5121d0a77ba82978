import random
import re

import numpy as np
import pytest

from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.errors import InputError
from tests.data.support import CLEAN, infer, read

SPARSE = Schema("label", (), (), sparse=True)


def parsed(rows):
    pairs = [(key % 2**64, value) for key, value in rows.entries.tolist()]
    return [
        (label, pairs[start:end])
        for label, start, end in zip(
            rows.records["label"].tolist(), rows.offsets, rows.offsets[1:], strict=False
        )
    ]


def test_all_that_the_format_allows(write, any_blocks):
    path = write(
        "# a comment\n-1\n+1 0:1.5 2:0 1:-2e0\n\n"
        "1 qid:5000000000 3000000000:1\t7:+.5 # 9:9\r\n-1.0 18446744073709551615:1 4:nan 4:2 4:2#x"
    )
    assert infer(path) == SPARSE
    assert parsed(read(path, SPARSE)) == [
        (0, []),
        (1, [(0, 1.5), (1, -2)]),
        (1, [(3_000_000_000, 1), (7, 0.5)]),
        (0, [(2**64 - 1, 1), (4, 2), (4, 2)]),
    ]


def test_labels_may_be_absent_until_they_are_needed(write):
    path = write("3:1 1:2\n1 2:1\n")
    assert parsed(read(path, SPARSE, labelled=False)) == [
        (0, [(3, 1), (1, 2)]),
        (0, [(2, 1)]),
    ]
    with pytest.raises(InputError, match="line 1: column 'label' holds ''"):
        read(path, SPARSE)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *(
            (f"1 {word}", f"'{word}' is not index:value")
            for word in ("5", "-1:1", "a:1", ":1", "1:", "1.0:1")
        ),
        ("1 18446744073709551616:1", "is over 2\\^64 - 1"),
        *(
            (f"1 1:1 2:{value}", f"the value '{value}' is not a number")
            for value in ("x", "1,5", "1:1", "0x1")
        ),
        ("1,2 1:1", "a label must be"),
    ],
)
def test_bad_rows(write, row, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read(write(f"1 1:1\n{row}\n1 1:1\n"), SPARSE)


def test_a_row_may_hold_a_million_entries_and_no_more(write):
    assert len(read(write("1" + " 1:1" * 10**6), SPARSE).entries) == 10**6
    with pytest.raises(InputError, match="line 1: the row has more than the limit of 1,000,000"):
        read(write("1" + " 1:1" * (10**6 + 1)), SPARSE)


def test_formats_are_not_mixed_up(write):
    with pytest.raises(InputError, match="is text with commas, but the model reads libsvm"):
        read(write(CLEAN), SPARSE)
    with pytest.raises(InputError, match="is libsvm, but the model reads named columns"):
        read(write("1 1:1\n"))
    with pytest.raises(InputError, match="no columns for a setting to name"):
        infer(write("1 1:1\n"), drop=["1"])
    assert not infer(write("2026 10:30 report\n" + CLEAN.replace(",", "\t"), "a.tsv")).sparse


def slowly_parsed(line):
    """None for a bad row."""
    label, *words = re.split(rb"[ \t]+", line)
    pairs = [re.fullmatch(rb"(\d+):([^_\s]+)", word) for word in words if not re.fullmatch(rb"qid:.+", word)]
    is_label = re.fullmatch(rb"([-+]?0+|\+?0*1)(\.0*(e[-+]?0+)?)?", label)
    if not is_label or not all(pairs) or any(int(pair[1]) >= 2**64 for pair in pairs):
        return None
    try:
        values = np.array([float(pair[2]) for pair in pairs]).clip(-(largest := np.finfo("f").max), largest)
    except ValueError:
        return None
    return int(float(label) > 0), [
        (int(pair[1]), value) for pair, value in zip(pairs, values.astype("f").tolist(), strict=True) if value
    ]


@pytest.mark.parametrize("seed", range(5))
def test_fuzz_against_a_plain_parser(write, monkeypatch, seed):
    generator, text = random.Random(seed), bytearray(b"0\n")
    for _ in range(1000):
        keys = [generator.getrandbits(generator.choice([3, 33, 64])) for _ in range(generator.randrange(5))]
        pairs = [f"{key}:{generator.gauss(0, 9):{generator.choice('efg')}}" for key in keys]
        line = bytearray(" ".join(["1", *["qid:7"] * generator.randrange(2), *pairs]).encode() + b"\n")
        for _ in range(generator.randrange(3)):
            at = generator.randrange(1, len(line) + 1)
            line[at : at + generator.randrange(2)] = generator.choices(
                b"1239:: \t\r#-+.eq\0\x7f", k=generator.randrange(2)
            )
        text += line
    monkeypatch.setattr(lines, "BLOCK_BYTES", generator.randrange(500, 5000))
    kept = filter(None, (line.split(b"#")[0].strip(b" \t") for line in bytes(text).splitlines()))
    expected = list(map(slowly_parsed, kept))
    rows = read(write(bytes(text), "rows.svm"), SPARSE, notes=(notes := []), skip_bad_rows=True)
    assert parsed(rows) == list(filter(None, expected))
    assert notes[-1] == f"skipped {expected.count(None)} bad rows of {len(expected):,}"
    assert 100 < expected.count(None) < 600
