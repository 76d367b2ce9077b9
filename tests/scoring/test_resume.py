"""Interrupting `aiotf predict`, and `--resume`."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aiotf._platform import ENDING_SIGNALS
from aiotf._scoring import output, pipeline
from aiotf._scoring.write import lines
from tests.support import block_until, child_environment
from tests.support.command_line import parquet, saved
from tests.support.s3 import bucket, minio  # noqa: F401
from tests.support.serving import COMMAND

STORED = Path(__file__).parent / "stored_jobs"
FLAGS = "--signature=dense", "--keep=id", "--on-error=record", "--max-batch-size=8"


def write_input(name, count=100):
    rows = [{"id": f"{row:03}", "x": None if row % 17 == 5 else [row / 99, 1 / (row + 1), 0.5]} for row in range(count)]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        Path(name).write_text("id,x\n" + "".join(f'{row["id"]},"{row["x"] or ""}"\n' for row in rows))
    elif name.endswith(".npy"):
        np.save(name, [row["x"] or [0, 0, 0] for row in rows])
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def content(name):
    if name.endswith(".npz"):
        with np.load(name) as arrays:
            return arrays["y"].tolist()
    return pq.read_table(name).to_pylist() if name.endswith(".parquet") else Path(name).read_text()


def hidden_files():
    return sorted(name for name in os.listdir() if name.startswith("."))


def restore(folder):
    """Copies a stored job here, with the times that its progress file expects."""
    for file in STORED / "double.pb", *(folder.iterdir() if folder == STORED else folder.rglob("*")):
        if file.is_file():
            copy = Path(file.name if file.parent == STORED else file.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            os.utime(shutil.copy(file, copy.with_name(copy.name.replace("out.", ".out."))), ns=(0, 10**18))


@pytest.fixture
def break_off(predict, monkeypatch):
    """Runs a job that saves after every call, and whose disk fills up halfway through a write."""

    def run(*arguments, after=3, **options):
        append, writes = output.FileOutput.append, iter(range(after))

        async def append_until_full(self, data, threads):
            if next(writes, None) is not None:
                return await append(self, data, threads)
            await append(self, data[: len(data) // 2], threads)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "_WRITE_BYTES", 0)
            patch.setattr(pipeline, "_SAVE_SECONDS", 0)
            patch.setattr(output.FileOutput, "append", append_until_full)
            assert "No space left" in predict(*arguments, status=1, **options).errors

    return run


@pytest.mark.parametrize(
    ("source", "suffix"),
    [("in.jsonl", "csv"), ("in.csv", "parquet"), ("in.parquet", "jsonl"), ("in.npy", "npz")],
)
def test_a_resumed_job_ends_as_an_unbroken_one_does(predict, break_off, source, suffix):
    arguments = write_input(source), *(FLAGS[::3] if suffix == "npz" else FLAGS)
    unbroken = predict(*arguments, "-o", f"whole.{suffix}")
    break_off(*arguments, "-o", f"out.{suffix}")
    before = json.loads(Path(f".out.{suffix}.progress").read_text())["records"]
    break_off(*arguments, "-o", f"out.{suffix}", "--resume", after=1)
    assert 0 < before < json.loads(Path(f".out.{suffix}.progress").read_text())["records"] < 100
    assert not os.path.exists(f"out.{suffix}")
    assert predict(*arguments, "-o", f"out.{suffix}", "--resume") == unbroken
    assert (content(f"out.{suffix}"), hidden_files()) == (content(f"whole.{suffix}"), [])


def test_a_job_resumes_among_records_that_ran_out_of_order(predict, break_off):
    Path("in.jsonl").write_text("".join(f"{[row] * (1 + row % 3)}\n" for row in range(40)))
    arguments = "in.jsonl", "--signature=sees_padding", "--max-batch-size=4", "-o", "out.jsonl", "--resume"
    break_off(*arguments, after=17)
    predict(*arguments)
    assert [json.loads(line)["y"] for line in content("out.jsonl").splitlines()] == list(range(40))


def test_resume_refuses_another_job_and_keeps_the_progress(predict, break_off, samples):
    model = Path(shutil.copytree(samples / "dense", "model"))
    arguments = write_input("in.csv"), *FLAGS, "-o", "out.jsonl", "--resume"
    break_off(*arguments, model=model)
    before = {name: Path(name).read_bytes() for name in hidden_files()}

    def refusal(*flags):
        errors = predict(*arguments, *flags, status=1, model=model).errors
        assert {name: Path(name).read_bytes() for name in hidden_files()} == before
        return errors

    assert "--max-batch-size (it was 8) changed" in refusal("--max-batch-size=9")
    assert "--tags (it was not given) changed" in refusal("--tags=serve")
    assert "no signature" in refusal("--signature=mistyped")
    os.utime(model / "variables" / "variables.index", (0, 0))
    assert "since the model changed" in refusal()
    write_input("in.csv", 101)
    assert "since the input and the model changed" in refusal()
    predict(*arguments[:-1], model=model)
    assert (content("out.jsonl").count("\n"), hidden_files()) == (101, [])


@pytest.mark.parametrize(
    ("name", "damaged", "cause"),
    [("progress", "{", "is damaged"), ("progress", '{"version": 3}', "later release"), ("partial", "", "cut short")],
)
def test_resume_refuses_files_that_it_cannot_trust(predict, break_off, name, damaged, cause):
    arguments = write_input("in.csv"), *FLAGS, "-o", "out.jsonl", "--resume"
    break_off(*arguments)
    Path(f".out.jsonl.{name}").write_text(damaged)
    assert cause in predict(*arguments, status=1).errors


@pytest.mark.posix
def test_a_job_resumes_over_a_read_only_output_and_keeps_its_mode(predict, break_off):
    Path("out.jsonl").touch(0o400)
    arguments = write_input("in.csv"), *FLAGS, "-o", "out.jsonl", "--resume"
    break_off(*arguments)
    assert os.stat(".out.jsonl.partial").st_mode & 0o777 == 0o600
    predict(*arguments)
    assert (os.stat("out.jsonl").st_mode & 0o777, content("out.jsonl").count("\n")) == (0o400, 100)


def test_two_jobs_cannot_write_one_file(predict):
    with output.open_output("out.csv") as first:
        assert "Another job is writing out.csv" in predict(write_input("in.csv"), "-o", "out.csv", status=1).errors
        assert hidden_files() == [".out.csv.partial"]
        first.abandon(could_resume=False)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "npz"])
def test_a_job_that_version_1_saved_is_resumed(predict, suffix):
    """The first row of each stored output was made 100, which shows that it is not computed again."""
    restore(STORED)
    predict("in.csv", "--inputs=x:0", "--outputs=y:0", "-o", f"out.{suffix}", "--resume", model="double.pb")
    written = content(f"out.{suffix}")
    written = [json.loads(line) for line in written.splitlines()] if suffix == "jsonl" else written
    assert [row if suffix == "npz" else row["y"] for row in written] == [100, 4, 6]


@pytest.mark.parametrize(
    ("job", "source", "expected", "cause"),
    [
        ("1_parts", ["in.parquet"], [100, 4, 6], None),
        ("1_title", ["in.csv"], [100, 4, 6], None),
        ("1_quotes", ["in.tsv"], [2, 4, 6], "it took a quote that is text"),
        ("1_commas", ["in.csv"], [3, 4, 6], "it knew neither decimal commas"),
        ("1_table", ["in.txt"], [2, 4, 6], "it took a table for JSON Lines"),
        ("2_list", ["a.csv", "b.csv"], [100, 4, 6], None),
    ],
)
def test_a_stored_job_resumes_unless_its_records_are_now_read_differently(predict, job, source, expected, cause):
    """Each was saved by the release that wrote that version of the progress file. Its first result was made 100."""
    restore(STORED / job)
    flags = "--inputs=x:0", "--outputs=y:0", "--on-error=record", "-o", "out.jsonl", "--resume"
    errors = predict(*source, *flags, model="double.pb").errors
    assert [json.loads(line)["y"] for line in content("out.jsonl").splitlines()] == expected
    assert (f"An earlier release began it, and {cause}" in errors) if cause else "starts again" not in errors


@pytest.fixture
def failing_rename(monkeypatch):
    """Inside the block, nothing can be renamed to the output."""

    @contextlib.contextmanager
    def block():
        def replace(source, target, replace=os.replace):
            if not Path(target).name.startswith("."):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            yield

    return block


@pytest.mark.parametrize(
    ("signature", "source", "cause"),
    [
        ("bill", lambda: [parquet("t.parquet/count=2/0.parquet", price=[1])[:9]], "the names of folders"),
        ("echo", lambda: [saved("in.csv", 'words\n"a\r\nb"\n')], "the line ends inside cells"),
        ("echo", lambda: [saved("in.csv", 'words,"a, b"\n c,d\n')], "the spaces at the start of cells"),
        ("echo", lambda: [saved("in.csv", 'words\n"a \\"b\\""\n')], "a backslash escapes"),
        ("bill", lambda: [parquet("t.parquet/_day=2/0.parquet", price=[1])[:9]], "names start with _"),
        (
            "square",
            lambda: [parquet(x=pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2)).swapaxes(1, 2)))],
            "tensor",
        ),
    ],
    ids=["partition", "line ends", "spaces", "escapes", "underscore", "tensor"],
)
def test_each_correction_restarts_a_job_of_version_1(predict, failing_rename, signature, source, cause):
    arguments = *source(), f"--signature={signature}", "-o", "out.jsonl", "--resume"
    with failing_rename():
        predict(*arguments, status=1)
    progress = Path(".out.jsonl.progress")
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"version": 1}))
    assert cause in predict(*arguments).errors.partition("The job starts again.")[2]
    assert content("out.jsonl").count("\n") == 1


@pytest.mark.slow
def test_a_job_resumes_with_a_model_in_a_bucket_unless_that_changed(predict, break_off, samples, bucket):  # noqa: F811
    bucket.upload(samples / "dense", "m/1")
    arguments, model = (write_input("in.csv"), *FLAGS, "-o", "out.jsonl", "--resume"), f"{bucket.url}/m"
    break_off(*arguments, model=model)
    bucket.put("m/1/assets/words.txt", b"new")
    assert "since the model changed" in predict(*arguments, model=model, status=1).errors
    bucket.delete("m/1/assets")
    predict(*arguments, model=model)
    assert content("out.jsonl").count("\n") == 100


def test_a_job_resumes_across_files(predict, break_off):
    os.mkdir("day=1")
    files = [write_input(f"day=1/{name}", 20) for name in ("a.csv", "b.parquet", "c.jsonl")]
    unbroken = predict(*files, *FLAGS, "-o", "whole.jsonl")
    flags = *FLAGS, "-o", "out.jsonl", "--resume"
    break_off(*files, *flags, after=7)
    assert 20 < json.loads(Path(".out.jsonl.progress").read_text())["records"] < 60
    assert "the input changed" in predict(*reversed(files), *flags, status=1).errors
    assert (predict(*files, *flags), content("out.jsonl")) == (unbroken, content("whole.jsonl"))
    break_off(files[0], *flags, after=1)
    os.rename("day=1", "day=2")
    assert "the input's folders changed" in predict("day=2/a.csv", *flags, status=1).errors


@pytest.mark.everywhere
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_finished_job_is_kept_if_it_cannot_be_renamed(echo, failing_rename, monkeypatch, name):
    arguments = saved("in.jsonl", "1\n2\n"), "-o", name, "--resume"
    with failing_rename():
        assert "2 records are saved. Add --resume" in echo(*arguments, status=1).errors
    synced = []
    monkeypatch.setattr(output, "sync_folder", lambda folder: synced.append((folder / name).exists()))
    monkeypatch.setattr(pipeline.Pipeline, "_score", None)  # No record is scored again.
    echo(*arguments)
    assert (len(content(name).splitlines()), hidden_files(), synced) == (2 + name.endswith("csv"), [], [True])


def test_finished_results_from_standard_input_are_kept_too(echo, failing_rename, command):
    echo(saved("in.jsonl", ""))  # This writes the model.
    with failing_rename():
        flags = "--inputs=x", "--outputs=y", "-o", "out.jsonl"
        errors = command("predict", *Path().glob("*.pb"), "-", *flags, stdin=b"1", exit_code=1)[1]
    assert "All the results are in" in errors and content(".out.jsonl.partial") == '{"y": 1.0}\n'


def test_a_job_that_was_killed_just_after_its_rename_runs_again(echo, failing_rename):
    arguments = saved("in.jsonl", "1"), "-o", "out.jsonl", "--resume"
    with failing_rename():
        echo(*arguments, status=1)
    os.rename(".out.jsonl.partial", "out.jsonl")
    echo(*arguments)
    assert (content("out.jsonl"), hidden_files()) == ('{"y": 1.0}\n', [])


@pytest.mark.everywhere
@pytest.mark.parametrize("number", ENDING_SIGNALS)
def test_a_signal_is_not_lost_in_code_that_swallows_exceptions(predict, monkeypatch, number):
    def swallowing(array, to_lists=lines.to_lists):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)
        return to_lists(array)

    arguments = write_input("in.jsonl", 3000), *FLAGS[:3], "-o", "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(lines, "to_lists", swallowing)
        errors = predict(*arguments, status=128 + number).errors
    assert errors.endswith(" records are saved. Add --resume to continue from there.\naiotf: Interrupted.\n")
    predict(*arguments, "--resume")
    assert [json.loads(line)["id"] for line in content("out.jsonl").splitlines()] == [f"{n:03}" for n in range(3000)]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "suffix"), [("in.parquet", "parquet"), ("in.csv", "jsonl")])
def test_a_job_that_is_killed_at_random_moments_loses_and_repeats_nothing(predict, samples, source, suffix):
    arguments = write_input(source, 40_000), *FLAGS, "--resume", "-o"
    predict(*arguments, f"whole.{suffix}")
    program = "import aiotf._cli as c, aiotf._scoring.pipeline as p; p._SAVE_SECONDS = p._WRITE_SECONDS = .01; c.main()"
    command = [COMMAND[0], "-c", program, "predict", samples / "dense", *arguments, f"out.{suffix}"]
    partial, chance = Path(f".out.{suffix}.partial"), random.Random(0)
    size = 0
    for _ in range(4):
        size += chance.randrange(20_000, 200_000)
        with subprocess.Popen(command, env=child_environment(), stderr=subprocess.DEVNULL) as process:
            block_until(lambda size=size: partial.exists() and partial.stat().st_size > size)
            process.kill()
        assert process.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
        size = partial.stat().st_size
    assert json.loads(Path(f".out.{suffix}.progress").read_text())["records"] > 0
    predict(*arguments, f"out.{suffix}")
    assert (content(f"out.{suffix}") == content(f"whole.{suffix}"), hidden_files()) == (True, [])
