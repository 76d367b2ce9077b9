"""The limit on a batch's bytes follows measured gain. The tests of its choices give it a clock of their own."""

import logging

import numpy as np
import pytest

import aiotf
from aiotf._calls import byte_limit

MB, CALL = 1 << 20, 600_000


@pytest.fixture
def traffic(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(byte_limit, "perf_counter", lambda: now[0])

    def traffic(limit, seconds_for_rows, batches, call=CALL, others_wait=True):
        """The rows of each batch, with calls always waiting."""
        sizes = []
        for _ in range(batches):
            sizes.append(rows := max(1, min(64, limit.bytes // call)))
            start = limit.begin(others_wait)
            now[0] += seconds_for_rows(rows)
            limit.end(start, rows * call, is_full=rows < 64)
        return sizes

    return traffic


def decoder(rows):
    return 1 + 1.5 * (rows - 1) / 7


def test_a_gain_lifts_the_limit_as_far_as_it_lasts(traffic):
    assert traffic(byte_limit.ByteLimit("m"), decoder, 100)[-1] == 27  # 64 rows gain under a tenth more


@pytest.mark.parametrize(("call", "rows"), [(5 * MB, 12), (40 * MB, 1)])
def test_no_gain_lifts_it_beyond_64_mb(traffic, call, rows):
    assert max(traffic(byte_limit.ByteLimit("m"), lambda rows: 1, 100, call)) == rows


def test_a_model_that_loses_by_batching_pays_little_for_the_trials(traffic):
    sizes = traffic(byte_limit.ByteLimit("m"), lambda rows: rows * 1.3 if rows > 1 else 1, 2000)
    assert sum(rows for rows in sizes if rows > 1) < 0.04 * sum(sizes)


def test_a_limit_that_no_longer_pays_comes_down(traffic):
    limit = byte_limit.ByteLimit("m")
    traffic(limit, decoder, 100)
    assert traffic(limit, lambda rows: rows**1.2, 400)[-1] == 1


def test_batches_that_began_before_a_trial_do_not_decide_it(monkeypatch):
    """Sixteen workers each have a batch of one row running when the limit is raised."""
    now, limit = [0.0], byte_limit.ByteLimit("m")
    monkeypatch.setattr(byte_limit, "perf_counter", lambda: now[0])
    running = [(limit.begin(True), 1) for _ in range(16)]
    for _ in range(100):
        start, rows = running.pop(0)
        now[0] += decoder(rows)
        limit.end(start, rows * CALL, is_full=True)
        running.append((limit.begin(True), limit.bytes // CALL))
    assert limit.bytes > MB


def test_it_logs_once_and_only_when_it_holds_a_batch_back(traffic, caplog):
    caplog.set_level(logging.INFO, "aiotf")
    limit = byte_limit.ByteLimit("The signature 's'")
    assert (set(traffic(limit, decoder, 50, others_wait=False)), caplog.messages) == ({1}, [])
    traffic(limit, decoder, 50)
    (line,) = caplog.messages
    assert line.startswith("The signature 's' has batches held back by a limit of 1 MB")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_large_calls_that_wait_are_joined_in_a_trial(one_worker, together):
    x = aiotf.Graph().placeholder("float32", [None, CALL // 4])
    ends = {"inputs": {"x": x}, "outputs": {"y": x.graph.op("Max", x, 1)}}
    async with await aiotf.Model.from_graph(x.graph, **ends, executor=one_worker, batching=aiotf.Batching()) as model:
        results = await together(model.predict, [np.full((1, CALL // 4), n, np.float32) for n in range(24)])
        assert [result["y"].item() for result in results] == list(range(24))
        assert model.stats().batch_sizes == {1: 12, 6: 2}
