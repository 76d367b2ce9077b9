"""`aiotf predict` runs records together where that changes no answer, and only there."""

import json
from pathlib import Path

import numpy as np
import pytest

from aiotf import Model


def lines(records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "in.jsonl"


@pytest.fixture
def runs(monkeypatch):
    """The number of runs that each job needed."""
    counts, aclose = [], Model.aclose

    async def count_and_close(self):
        counts.append(self.stats().run_time.count)
        await aclose(self)

    monkeypatch.setattr(Model, "aclose", count_and_close)
    return counts


@pytest.mark.parametrize(
    ("signature", "records", "expected"),
    [
        ("pads_inside", ["aa bb"] * 300 + ["cccc", "d d d"], [2] * 300 + [4, 1]),
        ("positives", [[1, 0], [2, 3], [0, 0]] * 30, [[1], [2, 3], []] * 30),
        ("mixes_rows", [[1, 2]] * 300 + [[1, 4], [4, 8]], [[0.5, 1]] * 300 + [[0.25, 1], [0.5, 1]]),
        ("accumulate", [1] * 300, list(range(1, 301))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_record_gets_the_answer_that_it_gets_alone(predict, signature, records, expected):
    finished = predict(lines(records), f"--signature={signature}")
    assert [value for row in finished.rows for value in row.values()] == expected
    assert (finished.errors.count("\n"), "runs unbatched" in finished.errors) == (1, True)


def test_rows_that_mix_only_in_a_later_batch_condemn_the_earlier_ones(predict):
    records = [[0, 1], [1, 1], [0, 0.5], [1, 0]] + [[1, 2], [4, 8]] * 2
    finished = predict(lines(records), "--signature=mixes_rows", "--max-batch-size=4")
    assert [row["y"] for row in finished.rows] == [[0, 1], [1, 1], [0, 1], [1, 0]] + [[0.5, 1]] * 4


def test_an_ordinary_model_runs_in_full_batches(predict, runs):
    np.save("in.npy", np.arange(2048 * 3).reshape(2048, 3))
    assert predict("in.npy", "--signature=double").rows[-1] == {"y": [12282, 12284, 12286]}
    predict("in.npy", "--signature=double", "--max-batch-size=256")
    predict("in.npy", "--signature=add_up")
    assert runs == [2, 8, 32]


def test_a_record_that_fails_a_large_batch_is_found_in_few_runs(predict, runs):
    records = [7 if row == 3500 else row % 3 for row in range(4096)]
    finished = predict(lines(records), "--signature=look_up", "--on-error=record")
    assert [row["y"] for row in finished.rows] == [None if index == 7 else 10 + 10 * index for index in records]
    assert runs[0] <= 4 + 16 + 16 + 4


def test_a_doubt_can_be_overruled(predict, runs):
    source = lines(["aa bb"] * 128)
    assert "pass --assume-independent." in predict(source, "--signature=pads_inside").errors
    assert predict(source, "--signature=pads_inside", "--assume-independent") == ([{"y": 2}] * 128, "")
    assert runs == [128, 2]


def test_pad_batches_different_lengths_unless_the_padding_shows(predict, runs):
    records = [[2] * (1 + row % 7) for row in range(1000)]
    finished = predict(lines(records), "--signature=add_up", "--pad=ids=0")
    assert finished == ([{"y": sum(record)} for record in records], "")
    assert runs[0] < 1000
    finished = predict("in.jsonl", "--signature=sees_padding", "--pad=ids=0")
    assert (finished.rows, "depends on the padding" in finished.errors) == ([{"y": 2}] * 1000, True)


def test_records_of_one_length_run_together_and_are_written_in_order(predict, runs):
    records = [None if row == 50 else [row] * (1 + row % 5) for row in range(300)]
    finished = predict(lines(records), "--signature=sees_padding", "--on-error=record")
    assert ([row["y"] for row in finished.rows], runs) == ([record and record[0] for record in records], [5])
