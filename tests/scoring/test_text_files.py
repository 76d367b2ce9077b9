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
        "id,type,stars\nA,x,NA\nB,image,5\n",
        "id,type,stars\n1,x,none\n2,image,5\n",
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
        (";", ["0,5", "1,250", ",25"], [], "float64", [0.5, 1.25, 0.25]),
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
    assert "--decimal" in echo("in.csv", status=1).errors


def test_a_point_that_stands_for_a_missing_value_shows_no_decimal_mark(echo):
    assert echo(saved("in.csv", "n;x\na;12.000\nb;.\nc;7\n"), RECORD, dtype="int64").column() == [None, None, 7]


@pytest.mark.parametrize("top", ["2024\t\n\t\nid", '"Sales, net"\t\nid', "[id]", "\tQ1\n\tnet\nid"], **no_ids)
def test_tab_separated_text_is_known_by_its_header_whatever_stands_above(echo, top):
    assert echo(saved("in.txt", f"{top}\tx\na\t1\n")).column() == [1]


def test_a_stray_quote_in_a_file_that_quotes_its_cells_spoils_one_row(echo, monkeypatch):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", 20)
    content = '"n","x"\n1,"a\n' + "2,b\n" * 50
    assert echo(saved("in.csv", content), RECORD, dtype="string").column() == [None] + ["b"] * 50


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


@pytest.mark.parametrize("piece_bytes", [3, 1000])
@pytest.mark.parametrize("separator", ",\t")
def test_quotes_escaped_as_spark_writes_them(echo, monkeypatch, separator, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    texts = ['say "hi"', '12"', "plain", '"a", "b"\tc', 'one "1"\ntwo\n"3"', 'C:\\"x"', '{"k": ""}', "a,\tb"]
    cells = [json.dumps(text).replace("\\n", "\n").replace("\\t", "\t") for text in texts]
    saved("part-0.csv", "".join(f"C:\\new{separator}{cell}\n" for cell in cells))
    finished = echo("part-0.csv", "--columns=id,x", "--keep=id", dtype="string")
    assert finished.rows == [{"id": "C:\\new", "y": text} for text in texts]
    assert finished.errors.count("backslash") == 1


@pytest.mark.parametrize("piece_bytes", [3, 1000])
def test_a_backslash_before_a_quote_is_text_in_a_well_formed_row(echo, monkeypatch, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    texts = ["C:\\", ",", 'a\\"\nb', "\\\\host\\", '\\"']
    with open("in.csv", "w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([("n", "x"), *enumerate(texts)])
    assert echo("in.csv", dtype="string") == ([{"y": text} for text in texts], "")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('x\r\n"a\nb"\r\nc\r\n', ["a\nb", "c"]),
        ('"x"\n"a\nb"\n"c"\n', ["a\nb", "c"]),
        ('x\n"a\nb"\n"12"" pizza"\n', ["a\nb", '12" pizza']),
        ('x\n"Dear Ann,\n\nhello"\n', ["Dear Ann,\n\nhello"]),
        ('n\tx\r\n1\t"a\n2\tb"\r\n', ["a\n2\tb"]),
        ('n\tx\n1\t"a ""b""\n2\tc"\n', ['a "b"\n2\tc']),
        # In these, the quotes are text.
        ('n\tx\n1\t"a\n2\tb"\n3\tan empty "" string\n', ['"a', 'b"', 'an empty "" string']),
        ('k\tn\tx\na\t1\t"a\nb\t2\tb\n\t3\tc"\n', ['"a', "b", 'c"']),
    ],
    **no_ids,
)
def test_a_file_may_show_whether_its_quotes_enclose_cells(echo, content, expected):
    assert echo(saved("in.tsv", content), dtype="string").column() == expected


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("Customer reviews\nx\nhello\n", []),
        ("Reviews\nbody\nhello\n", ["--input=x=body"]),
        ("Reviews, March\nid,x\n1,hello\n", []),
    ],
    **no_ids,
)
def test_a_title_as_wide_as_a_table_of_text_is_no_rival_if_more_shows_the_header(echo, content, flags):
    finished = echo(saved("in.csv", content), *flags, dtype="string")
    assert finished == ([{"y": "hello"}], "aiotf: in.csv: the header is line 2.\n")


def test_a_header_may_hold_years_below_a_wide_title(echo):
    assert echo(saved("in.csv", "Source,Bank\n\nx,2024\n1,5\n")).column() == [1]


def test_a_table_below_too_many_empty_rows_is_not_taken_for_an_empty_file(echo):
    assert "first 31 rows are empty" in echo(saved("in.csv", ",\n" * 40 + "n,x\n1,2\n"), status=1).errors
    assert echo(saved("in.csv", ",\n" * 40)) == ([], "")


def test_other_columns_may_show_decimal_points(echo):
    assert echo(saved("in.csv", "x;z\n1.234;0.25\n12.500;3\n")).column() == pytest.approx([1.234, 12.5])
    for others in ("1.2", "3.4"), ("0.25", "0,5"), ("0.25", "text"):
        assert "--decimal" in echo(saved("in.csv", "x;z\n1.234;{}\n12.500;{}\n".format(*others)), status=1).errors
