"""Several files as one job: shards, parts, and folders whose names are columns."""

import contextlib
import datetime
import gzip
import json
import math
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from tests.support.command_line import parquet, saved

RECORD = "--on-error=record"


@pytest.mark.everywhere
def test_the_parts_of_a_folder_or_of_a_glob_are_one_table(echo):
    parts = [
        saved("out/part-0.csv", "id,x\na,1\n"),
        saved("out/part-1.csv", ""),
        saved("out/part-2.csv.gz", "X;id\n2;b"),
    ]
    markers = saved("out/_SUCCESS", ""), saved("out/.part-0.csv.crc", "?")
    expected = [{"id": "a", "y": 1}, {"id": "b", "y": 2}]
    assert echo("out", "--format=csv", "--keep=id") == (expected, "")
    assert echo(*markers, *parts, "--keep=id") == (expected, "")
    assert "Pass another --format" in echo("out", status=1).errors
    saved("out/_temporary/0/part-9.csv", "id,x\nz,9\n")
    notice = "aiotf: out: names that start with _ are left out, such as _temporary/0/part-9.csv.\n"
    assert echo("out", "--format=csv", "--keep=id") == (expected, notice)


def test_each_file_of_a_list_has_its_own_format_and_its_errors_name_it(echo):
    np.save("c.npy", [3])
    files = saved("a.jsonl", "1\nnull"), parquet("b.parquet", x=[2, None]), "c.npy", saved("d.csv", "x\nno\n")
    finished = echo(*files, RECORD)
    assert finished.column() == [1, None, 2, None, 3, None]
    places = [error.partition(":")[0] for error in finished.column("error") if error]
    assert places == ["a.jsonl, line 2", "b.parquet, row 1", "d.csv, row 2"]
    assert echo("c.npy", "d.csv", status=1).errors.startswith("aiotf: d.csv, row 2: ")
    assert "e.csv: The model needs 'x'" in echo("c.npy", saved("e.csv", "z\n1\n"), status=1).errors
    assert "would replace the input" in echo(*files, "-o", "d.csv", status=1).errors


@pytest.mark.parametrize(
    ("form", "header", "empty", "place"), [("csv", "x,z\n", ",\n", "a, row 3"), ("lines", "", "\n", "a, line 2")]
)
def test_empty_rows_at_the_end_of_a_part_are_counted_if_a_record_follows(echo, form, header, empty, place):
    parts = saved("a", f"{header}1,1\n{empty}"), saved("b", header + empty), saved("c", f"{header}2,2\n{empty}")
    errors = echo(*parts, "--format", form, dtype="string").errors
    assert errors.startswith("aiotf: 2 empty rows were") and errors.endswith(f"{place}.\n")


def test_a_partition_column_may_start_with_an_underscore(echo):
    parquet("t.parquet/_day=5/part-0.parquet", x=[1])
    assert echo("t.parquet", "--keep=_day") == ([{"_day": 5, "y": 1}], "")


def test_a_delta_table_is_said_to_hold_old_rows(echo):
    parquet("t/part-0.parquet", x=[1])
    saved("t/_delta_log/0.json", "{}")
    assert "deleted or replaced" in echo("t", "--format=parquet").errors


def test_standard_output_may_not_be_one_of_the_parts(echo):
    saved("t/a.jsonl", "1")
    with open("t/out.jsonl", "w") as file, contextlib.redirect_stdout(file):
        assert "Standard output goes to a file of the input" in echo("t", "--format=jsonl", status=1).errors


def test_a_bad_parquet_part_is_found_before_any_is_scored(echo):
    finished = echo(parquet("a.parquet", x=[1]), saved("b.parquet", "PAR1"), status=1)
    assert finished.rows == [] and "b.parquet: It is damaged" in finished.errors


def test_a_later_part_of_json_may_lack_a_kept_field(echo):
    files = saved("a.json", '{"id": 1, "x": 1}'), saved("b.json", '{"x": 2}')
    assert echo(*files, "--keep=id").column("id") == [1, None]


@pytest.mark.everywhere
def test_named_files_can_be_records(echo):
    saved("more/c/d.txt", "D")
    finished = echo(saved("a.txt", "A"), "more", "--format=files", dtype="string")
    assert finished.rows == [{"path": "a.txt", "y": "A"}, {"path": "more/c/d.txt", "y": "D"}]


def test_shards_as_tfx_writes_them(predict, samples):
    shards = [str(Path(f"Split-train/data_tfrecord-0000{index}-of-00002.gz")) for index in range(2)]
    for name in shards:
        saved(name, gzip.decompress((samples / "bills.tfrecord.gz").read_bytes()))
    for source in shards, ["Split-train", "--format=tfrecord"]:
        finished = predict(*source, "--signature=bill")
        assert finished.column("total") == [1.5, 3, 4.5] * 2
        assert finished.errors.count("optional") == 1
        assert f"{shards[0]} has no column for the optional 'extras', 'tags', so" in finished.errors


def test_partition_columns_are_those_that_arrow_finds(echo):
    table = pa.table({"id": [1, 2, 3], "x": [5, 6, 6], "city": ["a/b c", None, "Zoë=1"]})
    pq.write_to_dataset(table, "t.parquet", partition_cols=["x", "city"])
    echo("t.parquet", "--keep=id,city,x", "-o", "out.parquet")
    found = pq.read_table("out.parquet").to_pydict()
    assert found.pop("y") == found["x"]
    assert found == pyarrow.dataset.dataset("t.parquet", partitioning="hive").to_table().to_pydict()
    for pattern in "*", "*/*/*":
        assert echo(*sorted(Path("t.parquet").glob(pattern)), "--format=parquet").column() == [5, 6, 6]


@pytest.mark.parametrize(("form", "content"), [("csv", "Title\n\nid\n1\n"), ("json", '{"id": 1}')])
def test_partitions_of_other_formats_keep_their_spelling(echo, form, content):
    for value in "007", "1.5":
        saved(f"t/x={value}/part-0", content)
    finished = echo("t", "--format", form, "--keep=x,id")
    assert (finished.column("x"), finished.column()) == (["007", "1.5"], [7, 1.5])
    assert echo("t", "--format", form, "--keep=id", dtype="string").column() == ["007", "1.5"]


def test_a_files_own_column_comes_before_its_folders(echo):
    assert echo(saved("x=5/a.csv", "X\n1\n"), saved("x=5/b.jsonl", '{"X": 2}')).column() == [1, 2]


def test_an_optional_feature_comes_from_a_folder_or_is_said_to_be_missing(predict, samples):
    for count in 2, 3:
        parquet(f"t.parquet/count={count}/0.parquet", price=[10], extras=[[1]])
        saved(f"json/count={count}/0.json", '{"price": 10}\n{"price": 10, "extras": [1]}')
    for source, totals in (["t.parquet"], [21, 31]), (["json", "--format=json"], [20, 21, 30, 31]):
        finished = predict(*source, "--signature=bill")
        assert finished.column("total") == totals
        assert finished.errors.count("optional") == finished.errors.count("no column for the optional 'tags', so") == 1
    Path("shards/tags=new/count=9").mkdir(parents=True)
    shutil.copy(samples / "bills.tfrecord", "shards/tags=new/count=9")
    assert predict("shards", "--format=tfrecord", "--signature=bill").rows[0] == {"label": "new", "total": 1.5}


BIG = 2**60 + 1
NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], pa.int32()), [BIG], [1, BIG]),
        ([BIG], [2.0, math.nan], [BIG, 2, None]),
        ([1], [2.5], [1.0, 2.5]),
        ([BIG], [2.5], [str(BIG), "2.5"]),
        ([1], pa.array([2**64 - 1], pa.uint64()), [1, 2**64 - 1]),
        ([-1], pa.array([2**64 - 1], pa.uint64()), ["-1", str(2**64 - 1)]),
        ([Decimal(BIG)], [0.5], [str(BIG), "0.5"]),
        (pa.array([NOON], pa.timestamp("ms")), pa.array([NOON], pa.timestamp("us")), [NOON, NOON]),
        ([None], [{"a": 1}], [None, {"a": 1}]),
        ([{"a": None}], [{"a": [1]}], [{"a": None}, {"a": [1]}]),
        (pa.nulls(1, pa.string()), [{"a": 1}], [None, {"a": 1}]),
        ([{"a": 1}], [{"a": "b"}], ['{"a": 1}', '{"a": "b"}']),
        ([[1]], [2], ["[1]", "2"]),
        ([[]], [[BIG]], [[], [BIG]]),
    ],
    ids=lambda value: "",
)
def test_a_kept_column_loses_nothing_where_its_parts_differ_in_type(echo, first, second, expected):
    files = [parquet(f"{at}.parquet", id=ids, x=[0] * len(ids)) for at, ids in enumerate([first, second])]
    echo(*files, "--keep=id", "-o", "out.parquet")
    assert repr(pq.read_table("out.parquet")["id"].to_pylist()) == repr(expected)
    echo(*files, "--keep=id", "-o", "out.csv")
    assert Path("out.csv").read_text().count("\n") == 1 + len(expected)


@pytest.mark.parametrize("large", [12345678901, BIG])
def test_one_nan_does_not_make_floats_of_a_fields_integers(echo, large):
    saved("in.jsonl", "".join(json.dumps({"id": key, "x": 1}) + "\n" for key in (large, math.nan)))
    echo("in.jsonl", "--keep=id", "-o", "out.csv")
    assert Path("out.csv").read_text().split() == ['"id","y"', f"{large},1", ",1"]
