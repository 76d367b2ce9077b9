"""The files that `aiotf predict` reads, and how their columns reach the model."""

import base64
import csv
import datetime
import decimal
import io
import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotf
from aiotf._scoring.read import delimited
from tests.support import SHARED_MODELS, needs_shared_models
from tests.support.command_line import parquet, saved

CLEAN = 'id,name,a,b\n007,"Lee, Ann",1.5,2\n008,Zoë,-3,4e1\n'
SUMS = [{"id": "007", "name": "Lee, Ann", "sum": 3.5}, {"id": "008", "name": "Zoë", "sum": 37}]
SEMICOLONS = "id;name;a;b\n007;Lee, Ann;1.5;2\n008;Zoë;-3;4e1\n"
RECORD = "--on-error", "record"


def column(finished, name):
    return [row[name] for row in finished.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("ZIPPED.CSV.GZ", CLEAN),
        ("tabs.tsv", SEMICOLONS.replace(";", "\t")),
        ("tabs.csv", SEMICOLONS.replace(";", "\t")),
        ("semicolons.csv", SEMICOLONS),
        ("decimal commas.csv", SEMICOLONS.replace("1.5", "1,5")),
        ("tabs.txt", SEMICOLONS.replace(";", "\t")),
        ("commas.txt", CLEAN),
        ("windows.csv", "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip()),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("empty rows.csv", "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n")),
        ("title.csv", "Sales, by name\n\n" + SEMICOLONS),
        ("title of a sheet.csv", "Sales,,,\n,,,\n" + CLEAN),
        ("wide title.csv", "From,2024,to,2025\nMade,by,Ann,Lee\n,,,\n" + CLEAN),
        ("excel.csv", "sep=;\n" + SEMICOLONS),
        ("header[1].csv", CLEAN.replace("id,name,a,b", 'ID ,"Name", A,B')),
        ("spaces.csv", 'id, name, a, b\n007, "Lee, Ann", 1.5, 2\n008, "Zoë", -3 , 4e1\n'),
        ("two lines.csv", CLEAN.replace("\n", ",\n").replace("b,", 'b,"Price\nin EUR"')),
        ("fields.jsonl.gz", "".join(json.dumps({**row, "A": row["sum"], "b": 0}) + "\n" for row in SUMS)),
    ],
    ids=lambda value: value if "\n" not in value and "\r" not in value else "",
)
def test_a_file_as_people_save_it_gives_the_same_rows(predict, name, content):
    finished = predict(saved(name, content), "--keep", "id,name")
    line = {"empty rows": 2, "title": 3, "title of a sheet": 3, "wide title": 4, "excel": 2}.get(name[:-4])
    assert finished.rows == SUMS
    assert finished.errors.partition("\n")[0] == (f"aiotf: {name}: the header is line {line}." if line else "")


def test_format_overrides_the_suffix(predict):
    assert column(predict(saved("table.jsonl", CLEAN), "--format", "csv"), "sum") == [3.5, 37]
    assert "table.jsonl, line 1: Expecting value" in predict("table.jsonl", status=1).errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b\n1;2\n1,500;2\n", "in.csv, row 3: The column 'a' is '1,500', in which a comma or a point may be"),
        ("a,b\n1,5,2\n", "row 2: The header has 2 fields, but this row has 3. A value with ',' in it"),
        ("Title\n\na,b\n\n1,\n", "row 5: The column 'b' is empty."),
        ("a,b\n1,n/a\n", "The column 'b' is 'n/a', which is not a number."),
        ("a,b\n1,1e39\n", "The column 'b' is '1e39', which float32 cannot hold."),
        ('a,b\n1,"2\n3,4\n', "row 2: It opens a quote that is not closed"),
        ("a,b\n1,2\n".encode("utf-16"), "encoded as UTF-16"),
        ("a,b\n1,2\n".encode("utf-16-le"), "not text in UTF-8"),
        ("a,b\n1,2é\n".encode("latin-1"), "row 2: The column 'b' is not UTF-8."),
        ("Title\nid;a;c\n1;2;3\n", "The model needs 'b', which is not among 'id', 'a', 'c'."),
        ("p,q\n1,2\n3,4\na,b\n5,6\n", "The model needs 'a', which is not among 'p', 'q'."),
        ("a,b,b\n1,2,3\n", "'b' could be any of 'b', 'b'."),
    ],
    ids=lambda value: "",
)
def test_what_is_wrong_or_ambiguous_in_a_csv_is_named(predict, content, cause):
    errors = predict(saved("in.csv", content), status=1).errors
    assert (cause in errors, errors.count("\n") - errors.count("the header is line")) == (True, 1), errors


@pytest.mark.parametrize("piece_bytes", [7, 100])
def test_rows_are_the_same_wherever_the_file_is_cut_into_pieces(predict, monkeypatch, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    choose = random.Random(piece_bytes).choices
    texts = ["".join(choose('a,"\n é;', k=length % 12)) for length in range(60)]
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "words"), *enumerate(texts)])
    assert column(predict("in.csv", "--signature=echo"), "echo") == texts


@pytest.mark.parametrize("piece_bytes", [7, 1000])
@pytest.mark.parametrize("name", ["in.csv", "in.tsv"])
def test_a_stray_quote_spoils_only_its_own_row(predict, monkeypatch, name, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    cells = ['"open', "plain", '"closed"', '"two\nlines"', '5" wide', '"open again', 'a "b"', '"last', "end"]
    separator = "," if name == "in.csv" else "\t"
    saved(name, "".join(f"{key}{separator}{cell}\n" for key, cell in [("id", "words"), *enumerate(cells)]))
    finished = predict(name, "--signature=echo", "--keep=id", "--quoting=csv", *RECORD)
    assert column(finished, "id") == list("012345678")
    assert column(finished, "echo") == [None, "plain", "closed", "two\nlines", '5" wide', None, 'a "b"', None, "end"]
    assert finished.rows[5]["error"].startswith("row 7: It opens a quote that is not closed")


def test_in_a_table_of_one_column_an_empty_cell_is_a_record_and_a_blank_line_is_not(predict):
    source = saved("in.csv", 'words\n1\n\n""\n \n,,\n2\n')
    assert column(predict(source, "--signature=echo"), "echo") == ["1", "", "2"]
    assert column(predict(source, "--signature=look_up", "--input=index=words", *RECORD), "y") == [20, None, 30]


@pytest.mark.slow
def test_a_quoted_cell_may_be_long(predict):
    text = "line\n" * 300_000
    assert column(predict(saved("in.csv", f'words\n"{text}"\n'), "--signature=echo"), "echo") == [text]


def test_a_cell_is_parsed_as_its_inputs_type(predict):
    rows = ["255,9007199254740993,TRUE,inf", "3.0,-9223372036854775808,0,+.5", "1e2,+7,false,1E-2"]
    rows += ["256,1,1,1", "1.5,1,1,1", "1,9223372036854775808,1,1", "1,1e999999999,1,1", "1,1,2,1", "1,1,yes,1"]
    finished = predict(saved("in.csv", "\n".join(["byte,big,flag,real", *rows])), "--signature=kinds", *RECORD)
    assert finished.rows[:3] == [
        {"byte": 255, "big": 2**53 + 1, "flag": True, "real": math.inf, "error": None},
        {"byte": 3, "big": -(2**63), "flag": False, "real": 0.5, "error": None},
        {"byte": 100, "big": 7, "flag": False, "real": 0.01, "error": None},
    ]
    assert [error.split("'")[1] for error in column(finished, "error")[3:]] == ["byte"] * 2 + ["big"] * 2 + ["flag"] * 2


def test_typed_columns_lose_nothing_but_the_digits_of_floats(predict):
    source = parquet(
        byte=pa.array([1.0, 2.5, -1.0, 4.0, 5.0]),
        big=pa.array([2**63 - 1, 0, 0, 2**63, 0], pa.uint64()),
        flag=pa.array(["true"] * 4 + [None]).dictionary_encode(),
        real=pa.array([decimal.Decimal("0.10")] * 5),
    )
    finished = predict(source, "--signature=kinds", *RECORD)
    assert finished.rows[0] == {"byte": 1, "big": 2**63 - 1, "flag": True, "real": 0.1, "error": None}
    assert column(finished, "error")[1:] == [
        "row 1: The column 'byte' is 2.5, which uint8 cannot hold.",
        "row 2: The column 'byte' is -1.0, which uint8 cannot hold.",
        f"row 3: The column 'big' is {2**63}, which int64 cannot hold.",
        "row 4: The column 'flag' is empty.",
    ]
    dates = parquet(a=[datetime.date(2024, 1, 2)], b=[1])
    assert "The column 'a' holds date32[day], which cannot feed float32" in predict(dates, status=1).errors


def test_several_columns_make_a_vector(predict):
    np.savez("in.npz", r=[3, 6], p=[1, 4], q=[2, 5], other=np.array([None]))
    for source in (
        saved("in.csv", "r,P,q\n3,1,2\n6,4,5\n"),
        saved("in.jsonl", '{"r": 3, "p": 1, "q": 2}\n{"p": 4, "q": 5, "r": 6}'),
        parquet("alike.parquet", r=[3, 6], p=[1, 4], q=[2, 5]),
        parquet("mixed.parquet", r=["3", "6"], p=[[1], [4]], q=[2.0, 5.0]),
        "in.npz",
    ):
        assert column(predict(source, "--signature=double", "--input", "X=p,q,r"), "y") == [[2, 4, 6], [8, 10, 12]]
    assert column(predict("in.csv", "--signature=square", "--input=x=p,q,r,r"), "y")[0] == [[1, 3], [2, 3]]
    holes = parquet(p=[1, 1], q=[2, 2], r=[3, None])
    assert "row 1: The column 'r' is empty" in predict(holes, "--signature=double", "--input=x=p,q,r", status=1).errors


def test_lists_feed_vectors_and_matrices(predict):
    lists = [[1, 2], [3], None, [4, None], [], [5, 6]]
    for source in (
        parquet(ids=lists),
        saved("in.csv", "n,ids\n" + "".join(f'0,"{json.dumps(ids) if ids is not None else ""}"\n' for ids in lists)),
    ):
        assert column(predict(source, "--signature=add_up", *RECORD), "y") == [3, 3, None, None, 0, 11]
    finished = predict(parquet(x=[[[1, 2], [3, 4]], [[1], [2, 3]]]), "--signature=square", *RECORD)
    assert column(finished, "y") == [[[1, 3], [2, 4]], None]
    assert "not rectangular" in finished.rows[1]["error"]


def test_a_folder_of_parquet_parts_is_one_table(predict):
    Path("table.parquet").mkdir()
    parquet("table.parquet/part-1.parquet", b=[0.5], a=[3])
    parquet("table.parquet/part-0.parquet", a=[1, 2], b=[0, 0])
    saved("table.parquet/_SUCCESS", "")
    assert column(predict("table.parquet"), "sum") == [1, 2, 3.5]


def test_a_signature_that_takes_examples_gets_one_from_each_row(predict):
    expected = [{"label": "new", "total": 6}, {"label": "", "total": 3.75}]
    for source in (
        saved("in.csv", 'id,Price,count,tags,extras\n1,2,3,new,\n2,2,,,"[1, 0.75]"\n'),
        saved("in.jsonl", '{"price": 2, "count": 3, "tags": ["n", "ew"]}\n{"price": 2, "extras": [1, 0.75]}'),
        parquet(price=[2, 2], count=[3, None], tags=[["n", "ew"], None], extras=[[], [1, 0.75]]),
    ):
        assert predict(source, "--signature=bill").rows == expected
    assert "needs 'price'" in predict(saved("in.csv", "count\n1\n"), "--signature=bill", status=1).errors


def test_examples_that_are_serialized_already_are_fed_as_they_are(predict):
    example = aiotf.encode_example({"price": 2.5})
    value = {"b64": base64.b64encode(example).decode()}
    for source in saved("a.jsonl", json.dumps(value)), saved("b.jsonl", json.dumps({"examples": value})):
        assert column(predict(source, "--signature=bill"), "total") == [2.5]
    assert column(predict(parquet(examples=[example]), "--signature=bill"), "total") == [2.5]


@needs_shared_models
@pytest.mark.parametrize("name", ["half_plus_two_cpu", "half_plus_two_tf2"])
def test_old_exports_get_examples_too(predict, name):
    finished = predict(saved("in.csv", "id,x\n1,2\n2,3\n"), "--signature=regress_x_to_y", model=SHARED_MODELS / name)
    assert column(finished, "outputs") == [[3], [3.5]]


@pytest.mark.parametrize("name", ["bills.tfrecord", "bills.tfrecord.gz"])
def test_tfrecords_feed_examples_or_their_features(predict, samples, name):
    finished = predict(samples / name, "--signature=bill", "--keep=id")
    assert (column(finished, "id"), column(finished, "total")) == (["001", "002", "003"], [1.5, 3, 4.5])
    assert column(predict(samples / name, "--signature=double"), "y") == [[3, 2, 0], [3, 4, 0], [3, 6, 0]]
    assert column(predict(samples / name, "--input=a=price", "--input=b=count"), "sum") == [2.5, 3.5, 4.5]
    assert len(predict(samples / name, "--signature=echo", "--input=words=record").rows) == 3


def test_damage_in_a_tfrecord_file_is_found(predict, samples):
    data = bytearray((samples / "bills.tfrecord").read_bytes())
    finished = predict(saved("short.tfrecord", data[:-1]), "--signature=double", status=1)
    assert (len(finished.rows), finished.errors) == (2, "aiotf: short.tfrecord: It is cut short in record 2.\n")
    data[len(data) // 2] ^= 1
    finished = predict(saved("flipped.tfrecord", data), "--signature=bill", *RECORD)
    assert column(finished, "error") == [None, "record 1: It is damaged: its checksum is wrong.", None]


@pytest.mark.parametrize("name", ["x.tfrecord", "x.parquet", "x.csv.gz", "x.npy"])
def test_a_file_that_is_not_what_its_name_says_gets_one_line(predict, name):
    Path(name).write_text(CLEAN)
    errors = predict(name, "--signature=double", status=1).errors
    assert (errors.startswith(f"aiotf: {name}"), "damaged" in errors, errors.count("\n")) == (True, True, 1)


def test_plain_lines_feed_a_string(predict):
    source = saved("in.txt", b'\xef\xbb\xbf"a", b\r\n\r\n c\xe2\x80\xa8\r\ncaf\xe9')
    finished = predict(source, "--format=lines", "--signature=echo", "--keep=line", *RECORD)
    assert (column(finished, "line"), column(finished, "echo")) == ([1, 3, 4], ['"a", b', " c\u2028", None])
    assert "not valid UTF-8" in finished.rows[2]["error"]
    assert "only a string" in predict(source, "--format=lines", "--signature=double", status=1).errors
    assert "only one input, but the signature takes" in predict(source, "--format=lines", status=1).errors


@pytest.mark.posix
def test_a_folders_files_feed_a_string_and_keep_their_paths(predict, samples):
    Path("photos/b").mkdir(parents=True)
    shutil.copy(samples / "wide.jpg", "photos/a.jpg")
    shutil.copy(samples / "tall.jpg", "photos/b/é.jpg")
    saved("photos/.DS_Store", "")
    saved("photos/notes.txt", "no picture")
    Path("photos/gone.jpg").symlink_to("nowhere")
    for _ in range(2):  # the second job must not read the first one's output
        predict("photos", "--signature=measure", *RECORD, "-o", "photos/sizes.parquet")
        table = pq.read_table("photos/sizes.parquet").to_pydict()
        assert table["path"] == ["a.jpg", "b/é.jpg", "gone.jpg", "notes.txt"]
        assert table["size"] == [[8, 16], [24, 8], None, None]
        assert table["error"][3].startswith("file notes.txt: ") and "\n" not in table["error"][3]
    assert "photos, file gone.jpg: " in predict("photos", "--signature=measure", status=1).errors


def test_arrays_appended_to_an_npy_file_are_all_read(predict):
    file = io.BytesIO()
    for array in np.ones((2, 3)), np.asfortranarray(np.full((2, 3), 2)), np.full((1, 3), 3):
        np.save(file, array)
    assert [y[0] for y in column(predict(saved("x.npy", file.getvalue()), "--signature=double"), "y")] == [
        2,
        2,
        4,
        4,
        6,
    ]
    assert "damaged" in predict(saved("x.npy", file.getvalue() + b"\0"), "--signature=double", status=1).errors
    np.save(file, np.ones(5))
    assert "(5,) after" in predict(saved("x.npy", file.getvalue()), "--signature=double", status=1).errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--keep=idd"], "--keep names 'idd', which is not among 'id', 'a', 'b'"),
        (["--input=c=a"], "--input names 'c', but the signature takes 'a', 'b'"),
        (["--input=a=c"], "--input names 'c', which is not among"),
        (["--input=a=b", "--input=a=a"], "--input names 'a' twice"),
        (["--pad=c=0"], "'c'"),
        (["--keep=sum"], "two columns of the output would be named 'sum'"),
        (["--keep=id", "-o", "out.npz"], "--keep needs an output with named columns"),
        (["--resume"], "--resume needs"),
    ],
)
def test_a_mistyped_flag_is_refused(predict, flags, cause):
    for source in saved("in.csv", "id,a,b\n1,2,3\n"), saved("in.jsonl", '{"id": 1, "a": 2, "b": 3}'):
        finished = predict(source, *flags, status=1)
        assert (finished.rows, cause in finished.errors) == ([], True), finished.errors
