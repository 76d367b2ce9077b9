"""CSV, TSV and JSON as spreadsheets and other programs write them: each is read rightly, or refused with the remedy."""

import csv
import io
import json
import random
import zipfile

import pytest

from aiotf._scoring.read import delimited, json_array
from tests.support.command_line import saved

RECORD = "--on-error=record"
no_ids = {"ids": lambda value: ""}


@pytest.mark.parametrize(
    "content",
    [
        "id,type,body\n1,x,hello\n2,image,a cat\n",
        "id,type,body\nA,X,hello\nB,image,a cat\n",
        ",type,body\nA,x,hello\n",
        "id,type,body\n\n1,x,hello\n",
        "id,type,body\nA,,hi\nB,x,hello\n",
        "body\nx\nhello\n",
    ],
    **no_ids,
)
def test_a_row_that_holds_an_inputs_name_is_not_taken_for_the_header(echo, content):
    finished = echo(saved("in.csv", content), dtype="string", status=1)
    assert finished.rows == [] and "Its header could be line 1, which lacks a column" in finished.errors


def test_a_title_above_a_column_of_numbers_is_no_rival(echo):
    assert echo(saved("in.csv", "Sales\nx\n1\n")) == ([{"y": 1}], "aiotf: in.csv: the header is line 2.\n")


@pytest.mark.parametrize("piece_bytes", [3, 1000])
def test_empty_rows_between_records_are_counted(echo, monkeypatch, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    finished = echo(saved("in.csv", "x,z\n1,1\n,\n\n3,3\n,\n4,4\n,\n,\n"))
    assert finished.column() == [1, 3, 4]
    assert finished.errors.startswith("aiotf: 3 empty rows were") and finished.errors.endswith("in.csv, row 3.\n")
    assert echo(saved("in.csv", "x,z\n1,1\n,\n,\n")) == ([{"y": 1}], "")
    errors = echo(saved("in.txt", "a\nb\n\nc\n\n"), "--format=lines", dtype="string").errors
    assert errors.startswith("aiotf: 1 empty row was") and errors.endswith("in.txt, line 3.\n")


@pytest.mark.parametrize("piece_bytes", [5, 1000])
@pytest.mark.parametrize(
    "texts",
    [
        ['"I loved it', "fine", 'a pizza of 12"', "bad"],
        ['"never closed', "fine"],
        ['"Good" film', "fine"],
        ['"Good" "film"', "fine"],
        ['"one', 'and "two" more', '"three'],
    ],
    **no_ids,
)
def test_a_quote_in_a_tsv_with_no_quoting_is_text(echo, monkeypatch, texts, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    for row in "{0}\t{1}\n", "{1}\t{0}\r\n":
        saved("in.tsv", "".join(row.format(*cells) for cells in [("n", "x"), *enumerate(texts)]))
        assert echo("in.tsv", dtype="string").column() == texts


@pytest.mark.parametrize(
    ("name", "content", "as_rows", "as_cell"),
    [
        ("in.tsv", 'x\tmood\n"a\tgood\nb"\tbad\n', ['"a', 'b"'], ["a\tgood\nb"]),
        ("in.tsv", 'x\n"a\nb"\n', ['"a', 'b"'], ["a\nb"]),
        ("in.csv", 'x,n\n"a,1\nb,2\nc",3\n', ['"a', "b", 'c"'], ["a,1\nb,2\nc"]),
    ],
    **no_ids,
)
def test_lines_that_could_be_rows_or_one_cell_need_a_flag(echo, name, content, as_rows, as_cell):
    assert "Row 2 opens a quote that closes" in echo(saved(name, content), dtype="string", status=1).errors
    assert echo(name, "--quoting=none", dtype="string").column() == as_rows
    assert echo(name, "--quoting=csv", dtype="string").column() == as_cell


@pytest.mark.parametrize("piece_bytes", [3, 1000])
@pytest.mark.parametrize("separator", ",\t")
def test_real_cells_of_several_lines_are_kept_as_they_are(echo, monkeypatch, separator, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    texts = ["a\r\nb", "c\rd", "def f():\n\treturn 1", "Flat B\n12, High Street", 'say\n"hi" twice', "\n", " e"]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "x"), *enumerate(texts)])
    assert echo("in.csv", "--keep=x", dtype="string") == ([{"x": text, "y": text} for text in texts], "")


def test_a_comma_and_a_space_inside_a_name_do_not_make_the_file_spaced(echo):
    assert echo(saved("in.csv", 'x,"Price, USD"\n  a,1\n'), dtype="string").column() == ["  a"]


@pytest.mark.parametrize(
    ("separator", "cells", "flags", "dtype", "expected"),
    [
        (
            ";",
            ["1,5", "-2,25", "0,125", "1234,567", "1,5e3", "7"],
            [],
            "float64",
            [1.5, -2.25, 0.125, 1234.567, 1500, 7],
        ),
        (";", ["1.234,5", "1\xa0234,5", "1.000.000"], [], "float64", [1234.5, 1234.5, 1e6]),
        (";", ["1,234", "12.000", "0,5"], [], "float64", [1.234, 12000, 0.5]),
        (";", ["1.234", "0.5"], [], "float64", [1.234, 0.5]),
        (";", ["1,234", "12.000", "7"], [], "float64", [None, None, 7]),
        (";", ["1,234", "12.000", "1,5", "1.5"], [], "float64", [None, None, 1.5, 1.5]),
        (";", ["12.000", "7"], [], "int64", [None, 7]),
        ("\t", ["12.000", "1,5", "7"], [], "int64", [None, None, 7]),
        ("\t", ["12.000"], [], "float64", [12]),
        (",", ["12.000", '"1,500"'], [], "int64", [12, None]),
        (";", ["1,234", "12.000", "1.5", "inf"], ["--decimal=,"], "float64", [1.234, 12000, None, float("inf")]),
        ("\t", ["1,234", "12.000", "1,5"], ["--decimal=."], "int64", [1234, 12, None]),
        (",", ['"1,5"'], ["--decimal=,"], "float64", [1.5]),
    ],
    **no_ids,
)
def test_a_number_is_read_only_if_its_decimal_mark_is_known(echo, separator, cells, flags, dtype, expected):
    saved("in.csv", "".join(f"n{separator}{cell}\n" for cell in ["x", *cells]))
    finished = echo("in.csv", *flags, RECORD, dtype=dtype)
    assert finished.column() == expected
    assert all("--decimal" in error for error in finished.column("error") if error)


def test_one_column_of_decimal_commas(echo):
    assert echo(saved("in.csv", "x\n1,5\n2\n"), "--decimal", ",").column() == [1.5, 2]


def test_columns_stand_for_a_header(echo):
    for content in "a,1.5\nb,2\n", "a;1,5\nb;2\n", "\na\t1.5\nb\t2":
        assert echo(saved("in.csv", content), "--columns=id,x", "--keep=id").rows[0] == {"id": "a", "y": 1.5}
    assert "name its columns with --columns" in echo("in.csv", status=1).errors
    for content, cause in [
        ("a,1\nb,no\n", "in.csv, row 2: The column 'x' is 'no'"),
        ("a,1,2\n", "--columns names 2 fields, but this row has 3"),
        ("ID,x\na,1\n", "Leave out --columns"),
        ("a;1,5\n", "Its separator could be ',' or ';'"),
    ]:
        assert cause in echo(saved("in.csv", content), "--columns=id,x", status=1).errors
    assert "--columns is for CSV and TSV" in echo(saved("in.jsonl", "1"), "--columns=x", status=1).errors


@pytest.mark.everywhere
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_in_another_encoding_needs_its_name(echo, encoding):
    for name, content in ("in.txt", "n\tx\r\n1\tZoë €\r\n"), ("in.json", '[{"x": "Zoë €"}]'), ("in.jsonl", '"Zoë €"'):
        saved(name, content.encode(encoding))
        assert "--encoding" in echo(name, dtype="string", status=1).errors
        assert echo(name, "--encoding", encoding, dtype="string").column() == ["Zoë €"]
    assert "not in the encoding utf-32" in echo("in.txt", "--encoding=utf-32", status=1).errors


@pytest.mark.parametrize(
    ("content", "shape", "expected"),
    [
        ('[\n {"x": 1},\n {"x": 2}\n]\n', [None], [1, 2]),
        ('[{"x":1},{"x":2}]', [None], [1, 2]),
        ('[\n{"x": 1}\n]', [None], [1]),
        ("[1, 2]", [None], [1, 2]),
        ("[1, 2]", [None, 1], [[1], [2]]),
        ("[[1, 2], [3, 4]]", [None, 2], [[1, 2], [3, 4]]),
        ("[[1, 2],\n [3, 4]]", [None, 2], [[1, 2], [3, 4]]),
        ("[]", [None], []),
        # The rest are JSON Lines.
        ("[1, 2]", [None, 2], [[1, 2]]),
        ("[1,\t2]\n[3,\t4]\n", [None, 2], [[1, 2], [3, 4]]),
        ("[1,\n[3, 4]\n", [None, 2], [None, [3, 4]]),
        ('{"x":\t1}\n{"x": 2}', [None], [1, 2]),
        ("n/a\n2\n", [None], [None, 2]),
    ],
    **no_ids,
)
@pytest.mark.parametrize("name", ["in.json", "in.txt"])
def test_json_is_an_array_of_records_or_lines(echo, name, content, shape, expected):
    assert echo(saved(name, content), RECORD, shape=shape).column() == expected


def test_an_array_is_read_the_same_wherever_it_is_cut(echo, monkeypatch):
    monkeypatch.setattr(json_array, "_READ_BYTES", 7)
    chance = random.Random(0)
    records = [{"x": chance.random() * 1e-9, "t": '],"é' * chance.randrange(9)} for _ in range(1500)]
    finished = echo(saved("in.json", json.dumps(records, indent=1)), "--keep=t", dtype="float64")
    assert finished.rows == [{"t": record["t"], "y": record["x"]} for record in records]
    numbers = [record["x"] for record in records] * 3
    assert echo(saved("in.json", json.dumps(numbers)), dtype="float64").column() == numbers


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"x": 1}, {"x": 2', "Item 1 of its JSON array is malformed"),
        ('[{"x": 1}', "cut short"),
        ('[{"x": 1}] [', "More follows"),
        ('[{"x": 1}, {"x": "a"}]', "in.json, item 1: The input 'x' is float32"),
    ],
    **no_ids,
)
def test_what_is_wrong_in_an_array_is_named(echo, content, cause):
    finished = echo(saved("in.json", content), status=1)
    assert (finished.column(), cause in finished.errors) == ([1], True)


def test_a_workbook_or_an_archive_is_refused_by_name(echo):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("sheet.xml", "x\n1\n")
    for name, remedy in ("a.XLSX", "Save its sheet as CSV"), ("a.tar.gz", "Unpack it"), ("a.csv.zst", "Decompress it"):
        for flags in [], ["--format=csv"]:
            assert remedy in echo(saved(name, archive.getvalue()), *flags, status=1).errors
    assert echo(saved("really text.xls", "x\n1\n"), "--format=tsv").column() == [1]
