"""The tables that `aiotf predict` writes, and what becomes of bad records."""

import csv
import datetime
import json
import os
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aiotf._scoring import pipeline

RECORD = "--on-error", "record"


@pytest.fixture(params=["in one piece", "a call at a time"])
def pieces(request, monkeypatch):
    """How results are cut into pieces depends on time, and must not show."""
    if request.param == "a call at a time":
        monkeypatch.setattr(pipeline, "_WRITE_BYTES", 0)


def lines(*records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "in.jsonl"


def cells(name, separator=","):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_in_csv_a_vector_becomes_numbered_columns(predict, pieces, name, separator):
    source = lines({"id": "005", "ids": None}, {"id": "006", "ids": [1]}, {"id": "007", "ids": [2, 3]})
    predict(source, "--signature=same", "--keep=id", *RECORD, "-o", name)
    assert cells(name, separator) == [
        ["id", "y_0", "y_1", "error"],
        ["005", "", "", "line 1: The input 'ids' is int32, which cannot hold None."],
        ["006", "1", "", ""],
        ["007", "2", "3", ""],
    ]
    predict(lines([[0.1, 2], [3, 4]]), "--signature=square", "-o", name)
    assert cells(name, separator) == [["y_0", "y_1", "y_2", "y_3"], ["0.1", "3", "2", "4"]]


def test_text_that_a_spreadsheet_would_run_stays_text(predict):
    formulas, harmless = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", " =1"], ["-5", "+1.5e3", "a=b", 'x,"y"\nz']
    source = lines(*({"words": text, "=name": text} for text in formulas + harmless))
    predict(source, "--signature=echo", "--keep==name", "-o", "out.csv")
    expected = [f"'{text}" for text in formulas] + harmless
    assert cells("out.csv") == [["'=name", "echo"], *([text, text] for text in expected)]


def test_kept_columns_keep_their_types(predict):
    when = datetime.datetime(2024, 1, 2, 3, 4, 5)
    kept = {"id": pa.array([7], pa.int16()), "when": [when], "blob": [b"\xff"], "more": [{"k": [1]}], "none": [None]}
    pq.write_table(pa.table({**kept, "a": [1], "b": [2]}), "in.parquet")
    flags = "in.parquet", "--keep", ",".join(kept)
    predict(*flags, "-o", "out.parquet")
    expected = pq.read_table("in.parquet", columns=list(kept)).append_column("sum", pa.array([3], pa.float32()))
    assert pq.read_table("out.parquet").equals(expected)
    assert predict(*flags).rows == [
        {"id": 7, "when": when.isoformat(), "blob": {"b64": "/w=="}, "more": {"k": [1]}, "none": None, "sum": 3}
    ]
    predict(*flags, "-o", "out.csv")
    assert cells("out.csv")[1] == ["7", "2024-01-02 03:04:05.000000", '{"b64": "/w=="}', '{"k": [1]}', "", "3"]


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="this pyarrow has no UUIDs")
def test_a_kept_uuid_is_plain_text(predict):
    key = uuid.UUID(int=2**127 + 7)
    pq.write_table(pa.table({"id": pa.array([key.bytes], pa.uuid()), "a": [1], "b": [2]}), "in.parquet")
    predict("in.parquet", "--keep=id", "-o", "out.csv")
    assert cells("out.csv")[1] == [str(key), "3"]


def test_a_kept_time_that_python_cannot_hold_is_text(predict):
    days = pa.array([0, 2932897], pa.date32())
    pq.write_table(pa.table({"until": days, "a": [1, 1], "b": [2, 2]}), "in.parquet")
    assert [row["until"] for row in predict("in.parquet", "--keep=until").rows] == ["1970-01-01", "10000-01-01"]


def test_a_column_takes_a_type_that_holds_all_its_values(predict, pieces):
    records = [{"words": 1}, {"words": "a", "id": 1, "n": 1}, {"words": {"b64": "/w=="}, "id": "x", "n": 2.5}]
    predict(lines(*records), "--signature=echo", "--keep=id,n", *RECORD, "--max-batch-size=1", "-o", "out.parquet")
    table = pq.read_table("out.parquet").drop_columns("error")
    assert table.to_pydict() == {"id": [None, "1", "x"], "n": [None, 1, 2.5], "echo": [None, b"a", b"\xff"]}


def test_an_output_whose_length_varies_only_late_is_still_one_column(predict, pieces):
    predict(lines(*[[1, 0]] * 20, [2, 3], [0, 0]), "--signature=positives", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["y"].to_pylist() == [[1]] * 20 + [[2, 3], []]


@pytest.mark.parametrize("content", ["", "a,b\n"])
def test_no_records_make_a_table_with_no_rows(predict, content):
    Path("in.csv").write_text(content)
    predict("in.csv", "-o", "out.csv")
    predict("in.csv", "-o", "out.parquet", *RECORD)
    assert (cells("out.csv"), pq.read_table("out.parquet").to_pydict()) == ([["sum"]], {"sum": [], "error": []})


def test_bad_rows_are_recorded_in_their_places(predict):
    rows = {row: f"{row},{row % 3}" for row in range(5000)}
    rows |= {0: "0,", 70: "70,9", 71: "71,1,1", 4900: "4900,x", 4999: '4999,"1'}
    Path("in.csv").write_text("\n".join(["id,index", *rows.values()]))
    finished = predict("in.csv", "--signature=look_up", "--keep=id", *RECORD, "-o", "out.parquet")
    assert finished.errors == "aiotf: 5 of 5,000 records were bad.\n"
    table = pq.read_table("out.parquet").to_pydict()
    bad = {row: error for row, error in enumerate(table["error"]) if error}
    assert {row: error.partition(":")[0] for row, error in bad.items()} == {
        row: f"row {row + 2}" for row in (0, 70, 71, 4900, 4999)
    }
    assert "9 is not in [0, 3)" in bad[70]
    assert table["id"] == [str(row) for row in rows]
    assert table["y"] == [None if row in bad else 10 + row % 3 * 10 for row in rows]


def test_the_status_is_1_only_if_no_record_succeeded(predict):
    finished = predict(lines(7, None), "--signature=look_up", *RECORD, status=1)
    assert ([row["y"] for row in finished.rows], finished.errors) == ([None] * 2, "aiotf: 2 of 2 records were bad.\n")


def test_by_default_a_bad_row_stops_the_job_and_leaves_nothing(predict):
    pq.write_table(pa.table({"a": [1] * 4900 + [None] + [1] * 99, "b": [1] * 5000}), "in.parquet")
    errors = predict("in.parquet", "-o", "out.csv", status=1).errors
    assert (errors, os.listdir()) == ("aiotf: in.parquet, row 4900: The column 'a' is empty.\n", ["in.parquet"])
