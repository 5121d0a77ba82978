import datetime

import numpy as np
import pyarrow as pa
import pytest

from hashweave.data.schema import Schema
from hashweave.data.sources import lines
from hashweave.data.values.dates import DateColumn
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
            "Sun Mar 17 19:30:00 CET 2024",
            "2024-03-17T19:30+01:00[Europe/Paris]",
        ),
        *(
            "1710700200",
            "20240317183000000",
            "20240317_183000",
            "20240317T1830",
            "2024-03-17 18:30:00 +0000 UTC",
            "2024-03-17 14:30:00 America/New_York",
            "2024-03-18 03:30 JST",
            "17-Mar-24 06.30.00.000000 PM",
            "17.03.2024 18.30",
            "2024-03-17-18.30.00.000000",
            "\u200b2024-03-17 18:30\xa0",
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
    assert DateColumn(column).read("").values.tolist() == [SECONDS]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("at", "12:05 am", ("0",)),
        ("at", "23:59:59.5", ("23",)),
        ("at", "3/14/24 6 PM", ("18", "4", "14", "3")),
        ("dt", "2024031418", ("18", "4", "14", "3")),
        ("timestamp_ms", "1710700200000", ("18",)),
        ("unix_seconds", "1710700200", ("18",)),
        ("date_key", "20240229", ("0", "4", "29", "2")),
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
    with pytest.raises(InputError, match=r"line 2: .*in another order. Pass date_order"):
        read(doubtful, infer(doubtful), skip_bad_rows=True)
    day_first = infer(doubtful, date_order="dmy")
    assert months(read(doubtful, day_first)).tolist() == [2]
    with pytest.raises(InputError, match=r"line 3: .*no date in the order dmy"):
        read(write(log("01/02/2024", "01/13/2024")), day_first, skip_bad_rows=True)
    with pytest.raises(InputError, match="in another order"):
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
    assert infer(write("label,listed_at,at,updated_at\n1,2020-01-01,2024-01-01,2025-01-01\n")).time == "at"
    assert infer(write("label,day,timestamp\n1,3,1000.5\n")).time == "timestamp"


def test_a_year_that_leads_is_not_taken_for_the_day(write):
    path = write(log(*(f"24/11/{day:02}" for day in range(1, 29))))
    with pytest.raises(InputError, match="in another order"):
        read(path, infer(path))
    assert read(path, infer(path, date_order="ymd")).records["ids"][:, 2].tolist() == ids_of(
        *map(str, range(1, 29))
    )
    assert infer(write(log(*(f"{day:02}/11/24" for day in range(1, 29))))).dates == {"at": "dmy"}


def test_a_column_in_doubt_takes_the_order_of_the_others(write):
    assert infer(write("label,a,b\n1,01/02/2024,13/02/2024\n")).dates == {"a": "dmy", "b": "dmy"}


def test_a_word_that_recurs_among_dates_is_missing(write):
    path = write(log(*["2024-01-01"] * 40, "Pending", "pending"))
    assert np.isnan(read(path, infer(path)).records["numbers"][:, 0]).tolist() == [False] * 40 + [True] * 2


def test_durations_and_versions_are_no_dates(write):
    assert not infer(write(log(*["12:30"] * 50, "25:29"))).dates
    assert not infer(write("label,duration,app_version\n1,12:30,10.12.11\n")).dates
