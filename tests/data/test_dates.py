import datetime

import numpy as np
import pyarrow as pa
import pytest

from hashweave.data.readers import lines
from hashweave.data.schema import Schema
from hashweave.data.values.dates import read_dates
from hashweave.errors import InputError
from tests.data.support import ids_of, infer, read

MOMENT = datetime.datetime(2024, 3, 17, 18, 30, tzinfo=datetime.UTC)  # a Sunday
SECONDS = MOMENT.timestamp()
DATED = Schema("label", (), (), dates={"at": ""})


def log(*values, name="at"):
    return f"label\t{name}\n" + "".join(f"1\t{value}\n" for value in values)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "2024-03-17 18:30",
            "2024-03-17T18:30:00Z",
            "2024-03-17T20:30:00.000000000+02:00",
            "20240317T183000Z",
        ),
        *("2024-03-17 13:00:00 -0530", "2024-03-17 18:30:00 UTC", "2024/3/17 6:30 PM", "2024年3月17日 18:30"),
        *(
            "17/03/2024 18:30",
            "3/17/24 6:30:00 p.m.",
            "17.03.2024, 18:30",
            "17-Mar-24 18:30",
            "17. März 2024 18:30",
        ),
        *("March 17th, 2024 at 6:30pm", "Sun, 17 Mar 2024 18:30:00 GMT", "Sun Mar 17 18:30:00 +0000 2024"),
        *(
            "17/Mar/2024:19:30:00 +0100",
            "Sun Mar 17 18:30:00 CET 2024",
            "2024-03-17T19:30+01:00[Europe/Paris]",
        ),
        *(
            "1710700200",
            "1710700200.0",
            "1710700200000",
            "1710700200000000000",
            "202403171830",
            "20240317183000",
        ),
    ],
)
def test_a_time_in_each_spelling(write, text):
    path = write(log(text, "", "NA", name="time"))
    schema = infer(path)
    assert list(schema.dates) == ["time"]
    records = read(path, schema).records
    np.testing.assert_array_equal(records["numbers"][:, 0], [SECONDS, np.nan, np.nan])
    assert records["ids"].tolist() == [ids_of("18", "7", "17", "3"), *[ids_of("", "", "", "")] * 2]


@pytest.mark.parametrize(
    "column",
    [
        *(
            pa.array([MOMENT], pa.timestamp(unit, zone))
            for unit in ("s", "ns")
            for zone in (None, "Asia/Tokyo")
        ),
        pa.array([int(SECONDS) * 1000]),
        [MOMENT.astimezone(datetime.timezone(datetime.timedelta(hours=-5)))],
        [np.datetime64("2024-03-17T18:30", "ns")],
        [SECONDS],
    ],
)
def test_a_typed_time(column):
    assert read_dates(column, "").seconds.tolist() == [SECONDS]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("at", "12:05 am", ("0",)),
        ("at", "23:59:59.5", ("23",)),
        ("day", "20240229", ("0", "4", "29", "2")),
        ("hour", "14102107", ("7", "2", "21", "10")),
        ("born", "1950-01-01", ("0", "7", "1", "1")),
    ],
)
def test_other_kinds_of_time(write, name, text, parts):
    path = write(log(text, name=name))
    assert read(path, infer(path)).records["ids"][0, : len(parts)].tolist() == ids_of(*parts)


@pytest.mark.parametrize(
    "text", ["1.2.10", "3:1", "may 5 be 2024", "2024-13-45", "10.0.0.1", "12-345-67", "market 1 22"]
)
def test_what_is_no_date(write, text):
    assert not infer(write(log(text, text))).dates


def months(rows):
    return rows.records["numbers"][:, 0].astype("datetime64[s]").astype("datetime64[M]").astype(int) % 12 + 1


@pytest.mark.parametrize(("last", "order", "month"), [("13/02/2024", "dmy", 2), ("01/13/2024", "mdy", 1)])
def test_one_late_date_tells_the_order_of_all(write, monkeypatch, last, order, month):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 200)
    path = write(log(*["01/02/2024"] * 200, last))
    assert infer(path).dates == {"at": order}
    assert set(months(read(path, infer(path)))) == set(months(read(path, DATED))) == {month}


def test_day_and_month_are_never_swapped_silently(write):
    doubtful = write(log("01/02/2024"))
    with pytest.raises(InputError, match=r"line 2: .*either way round. Pass --date-order"):
        read(doubtful, infer(doubtful), skip_bad_rows=True)
    day_first = infer(doubtful, date_order="dmy")
    assert months(read(doubtful, day_first)).tolist() == [2]
    with pytest.raises(InputError, match=r"line 3: .*no date in the order dmy"):
        read(write(log("01/02/2024", "01/13/2024")), day_first, skip_bad_rows=True)
    with pytest.raises(InputError, match="either way round"):
        read(write(log("24-01-31")), DATED)
    assert months(read(write(log("01.02.2024")), DATED)).tolist() == [2]


@pytest.mark.parametrize("text", ["2024-02-30", "soon", "45322", "2024-01-01 25:00"])
def test_a_bad_date_is_a_bad_row(write, text):
    with pytest.raises(InputError, match=r"line 3: .*not a date"):
        read(write(log("2024-01-01", text)), DATED)


def test_the_time_of_a_row_is_no_birthday(write):
    path = write(
        "label,birth_date,user_created_at,clock,shown_at\n1,1990-01-01,2020-01-01,10:00,2024-01-01\n"
    )
    assert infer(path).time == "shown_at"
