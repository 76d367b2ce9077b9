"""`aiotf predict`."""

import contextlib
import io
import json
import os
import struct
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import FREE_THREADED, SHARED_MODELS, child_environment, needs_shared_models, run_python, until
from tests.support.serving import COMMAND, exported_models
from tests.support.signals import OWN_CONSOLE, press_ctrl_c

ROWS = np.arange(300, dtype=np.float32).reshape(150, 2)


@pytest.fixture
def model(tmp_path_factory):
    return exported_models(tmp_path_factory) / "assorted"


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.npy", saved(np.save, ROWS)),
        ("BY_COLUMN.NPY", saved(np.save, np.asfortranarray(ROWS.astype(">f8")))),
        ("unnamed.npz", saved(np.savez_compressed, np.asfortranarray(ROWS))),
        ("saved.jsonl", b"\xef\xbb\xbf\r\n" + as_lines(ROWS.tolist()).replace(b"\n", b"\r\n \r\n").rstrip()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_input_gives_the_same_lines(command, model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert command("predict", model, tmp_path / name) == (
        as_lines({"y": y} for y in (2 * ROWS).tolist()).decode(),
        "",
    )


def test_npy_out(command, model, tmp_path):
    command("predict", model, "-", "-o", tmp_path / "y.npy", stdin=as_lines({"x": x} for x in ROWS.tolist()))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 2 * ROWS, strict=True)
    command("predict", model, "-", "-o", tmp_path / "y.npy")
    assert np.load(tmp_path / "y.npy").shape == (0, 2)
    assert os.listdir(tmp_path) == ["y.npy"]


def test_outputs_that_do_not_follow_the_batch_are_computed_for_each_record(command, model, tmp_path):
    # With batches of two, "mean" has as many elements as a batch has rows.
    arguments = "--signature", "summary", "--max-batch-size", 2, "-o", tmp_path / "out.npz"
    command("predict", model, "-", *arguments, stdin=as_lines(ROWS.tolist()))
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_equal(dict(outputs), {"mean": ROWS, "sum": ROWS.sum(1), "y": 2 * ROWS})


@pytest.mark.parametrize(
    ("signature", "records", "expected"),
    [
        ("lengths", [[1], [1, 1], [2, 2], [], [3]], [{"y": length} for length in (1, 2, 2, 0, 1)]),
        ("accumulate", [1] * 200, [{"total": total + 1} for total in range(200)]),
        ("serving_default", [[0.1, float("inf")]], [{"y": [0.2, float("inf")]}]),
        (
            "echo",
            [{"text": "é", "count": 2**62, "flag": True}],
            [{"text": "é!", "text_bytes": {"b64": "w6k="}, "count": 2**62 + 1, "flag": False}],
        ),
    ],
)
def test_records_of_other_kinds(command, model, signature, records, expected):
    assert parsed(command("predict", model, "-", "--signature", signature, stdin=as_lines(records))[0]) == expected


def test_a_scalar_in_an_npz_goes_with_every_record(command, model, tmp_path):
    np.savez(tmp_path / "in.npz", x=ROWS, factor=3)
    printed, _ = command("predict", model, tmp_path / "in.npz", "--signature", "scale")
    assert parsed(printed) == [{"y": y} for y in (3 * ROWS).tolist()]


@needs_shared_models
def test_a_bare_number_suits_an_input_of_one_column(command):
    printed, _ = command("predict", SHARED_MODELS / "half_plus_two_cpu", "-", stdin=b"2\n[3]\n4\n")
    assert parsed(printed) == [{"y": [3.0]}, {"y": [3.5]}, {"y": [4.0]}]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(b"[1,", "Expecting value"), (b"\xff", "UTF-8"), (b"[1]", "has shape"), (b"7", "is not in"), (b"[" * 10**5, "32")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_by_line_after_the_results_before_it(command, model, bad, cause):
    lines = b"1\n\n" * 100 + bad + b"\n1\n"
    printed, errors = command("predict", model, "-", "--signature", "lookup", stdin=lines, exit_code=1)
    assert parsed(printed) == [{"y": 20}] * 100
    assert errors.startswith("aiotf: standard input, line 201: ")
    assert (errors.count("\n"), cause in errors) == (1, True)


@pytest.mark.parametrize(
    ("name", "content", "arguments", "cause"),
    [
        ("short.npy", saved(np.save, ROWS)[:-1], (), "cut short"),
        ("text.npz", b"[1, 2]\n", (), "not a .npz file"),
        ("objects.npy", saved(np.save, ROWS.astype(object)), (), "pickled"),
        ("uneven.npz", saved(np.savez, x=ROWS, factor=[1]), ("--signature", "scale"), "number of rows"),
        ("index.npy", saved(np.save, [0] * 70 + [3]), ("--signature", "lookup"), "index.npy, row 70: "),
        ("ragged.jsonl", b"[1, 2]\n[0, 0]\n", ("--signature", "positives"), "changes shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_run_leaves_the_old_output(command, model, tmp_path, name, content, arguments, cause):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "y.npz").write_text("old")
    _, errors = command("predict", model, tmp_path / name, "-o", tmp_path / "y.npz", *arguments, exit_code=1)
    assert (errors.count("\n") - errors.count("runs unbatched"), cause in errors) == (1, True), errors
    assert ((tmp_path / "y.npz").read_text(), sorted(os.listdir(tmp_path))) == ("old", [name, "y.npz"])


def test_the_input_is_never_replaced(command, model, tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    assert "would replace" in command("predict", model, tmp_path / "x.npy", "-o", tmp_path / "x.npy", exit_code=1)[1]


@pytest.mark.slow
def test_a_file_on_standard_input_is_never_replaced(model, tmp_path):
    source = tmp_path / "x.jsonl"
    source.write_text("[1, 2]")
    with source.open() as file:
        command = [*COMMAND, "predict", model, "-", "-o", source]
        finished = subprocess.run(command, env=child_environment(), stdin=file, capture_output=True, timeout=120)
    assert (b"would replace" in finished.stderr, source.read_text()) == (True, "[1, 2]")


def test_a_number_past_every_float_is_not_read_as_infinity(command, model):
    printed, errors = command("predict", model, "-", stdin=b"[1, 0e100]\n[1, -1E+999]\n", exit_code=1)
    assert parsed(printed) == [{"y": [2, 0]}]
    assert errors == "aiotf: standard input, line 2: The number -1E+999 is too large for any float.\n"


@pytest.mark.linux
@pytest.mark.slow
def test_a_full_disk_behind_standard_output_gets_one_line(model):
    command, environment = [*COMMAND, "predict", model, "-"], {**child_environment(), "PYTHONUNBUFFERED": ""}
    with open("/dev/full", "wb") as full:
        finished = subprocess.run(
            command, env=environment, input=b"[1, 2]", stdout=full, stderr=subprocess.PIPE, timeout=120
        )
    assert (finished.returncode, finished.stderr) == (1, b"aiotf: No space left on device.\n")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("end", "status"),
    [
        pytest.param(press_ctrl_c, 130, marks=pytest.mark.everywhere),
        pytest.param(subprocess.Popen.terminate, 143, marks=pytest.mark.posix),
        (subprocess.Popen.kill, None),
    ],
)
@pytest.mark.slow
async def test_an_interrupted_run_leaves_no_output(model, tmp_path, end, status):
    command = [*COMMAND, "predict", model, "-", "-o", tmp_path / "y.jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=child_environment(), text=True, **pipes, **OWN_CONSOLE) as process:
        process.stdin.write("[1, 2]\n" * 1000)
        process.stdin.flush()
        await until(lambda: any(file.stat().st_size for file in tmp_path.iterdir()))
        end(process)
        process.wait(30)
        if status is None:
            assert [file.suffix for file in tmp_path.iterdir()] == [".partial"]
        else:
            assert (process.returncode, process.stderr.read()) == (status, "aiotf: Interrupted.\n")
            assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.everywhere
def test_a_reader_that_leaves_early_is_no_error(model, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((100_000, 2)))
    command = [*COMMAND, "predict", model, tmp_path / "x.npy"]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b'{"y": [2.0, 2.0]}\n'
        process.stdout.close()
        assert (process.stderr.read().decode(), process.wait(30)) == ("", 141)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "head"), [("jsonl", b""), ("csv", b"x\n")])
@pytest.mark.everywhere
def test_slow_standard_input_is_answered_as_it_comes(model, form, head):
    command = [*COMMAND, "predict", model, "-", "--format", form]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    record = b'"[%d, 0]"\n' if form == "csv" else b"[%d, 0]\n"
    with subprocess.Popen(command, env=child_environment(), **pipes) as process:
        process.stdin.write(head)
        for number in range(3):
            process.stdin.write(record % number)
            assert json.loads(process.stdout.readline()) == {"y": [2 * number, 0]}
        process.stdin.write(b"nonsense\n")
        assert (process.wait(30), process.stderr.read().count(b"\n")) == (1, 1), "it ends though the pipe is open"


@pytest.mark.slow
@pytest.mark.posix
def test_closed_standard_streams_matter_only_if_they_are_used(model, tmp_path):
    def run(closing, *arguments):
        command = ["sh", "-c", f'exec "$@" {closing}', "sh", *COMMAND, "predict", model, *arguments]
        finished = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=120)
        return finished.returncode, finished.stderr

    source, output = tmp_path / "x.jsonl", tmp_path / "y.jsonl"
    source.write_text("[1, 2]")
    assert run("<&- >&- 2>&-", source, "-o", output, "--on-error=record") == (0, "")
    assert parsed(output.read_text()) == [{"y": [2, 4], "error": None}]
    assert run(">&-", source) == (1, "aiotf: Standard output is closed. Name a file with -o.\n")
    assert run("<&-", "-") == (1, "aiotf: Standard input is closed. Name a file to read.\n")


@pytest.mark.slow
def test_only_tables_and_tfrecords_need_the_extra(model, tmp_path):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["pyarrow", "google_crc32c"]))
        from aiotf._cli import main
        assert main() == 0
        sys.argv += ["-o", sys.argv[3] + ".csv"]
        assert main() == 1
    """
    (tmp_path / "x.jsonl").write_text('{"id": 7, "x": [1, 2]}')
    finished = run_python(source, "predict", model, tmp_path / "x.jsonl", "--keep=id")
    assert parsed(finished.stdout) == [{"id": 7, "y": [2, 4]}]
    assert "Writing csv needs the package pyarrow, which aiotf's `data` extra brings" in finished.stderr


@pytest.mark.slow
@pytest.mark.posix
def test_a_terminal_gets_a_progress_bar(model, tmp_path):
    import fcntl
    import pty
    import termios

    (tmp_path / "x.jsonl").write_bytes(as_lines(ROWS.tolist()))
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [*COMMAND, "predict", model, tmp_path / "x.jsonl", "-o", tmp_path / "y.jsonl"]
    subprocess.run(command, env=child_environment(), stderr=terminal, check=True, timeout=120)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    assert b"100%|" in shown and b"150/150 [" in shown and b"records/s, 0 bad]" in shown


@pytest.mark.linux
@pytest.mark.skipif(FREE_THREADED, reason="there each thread's heap takes longer than this job to level off")
@pytest.mark.parametrize(("suffix", "rows"), [(".npz", 8000), (".jsonl", 6000), (".parquet", 20_000)])
@pytest.mark.slow
def test_ten_times_the_input_needs_no_more_memory(model, tmp_path, suffix, rows):
    output = tmp_path / ("y.parquet" if suffix == ".parquet" else "y.npy")

    def peak_kibibytes(count):
        source = tmp_path / f"x{suffix}"
        if suffix == ".npz":
            np.savez(source, x=np.zeros((count, 256), np.float32))
        elif suffix == ".parquet":
            values = np.random.default_rng(0).random(count * 256, np.float32)
            pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 256)}), source)
        else:
            source.write_bytes(as_lines([[0] * 256]) * count)
        script = """
            from aiotf._cli import main
            assert main() == 0
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """
        flags = "--signature=wide", "--max-batch-size=64"  # with larger ones, so short a job has not reached its peak
        return int(run_python(script, "predict", model, source, *flags, "-o", output).stdout)

    # A row is one KiB, so holding the input or the output would take twice this margin.
    # Threads that start late add about 10 MB, whatever the length. Parquet is read thousands of rows at a time, so
    # its shorter job must be longer to fill the queues between reading and writing.
    assert peak_kibibytes(10 * rows) - peak_kibibytes(rows) < 4.5 * rows
    assert len(pq.read_table(output) if suffix == ".parquet" else np.load(output)) == rows
