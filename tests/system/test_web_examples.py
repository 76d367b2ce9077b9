"""The web apps in examples/, each under its real server on loopback, called by a real client."""

import asyncio
import contextlib
import math
import re
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest

import aiotf
from tests.support import ROOT, child_environment, run_tensorflow

FASTAPI = ["-m", "uvicorn", "fastapi_app:app", "--app-dir", "examples", "--port", "0", "--no-access-log"]


@contextlib.contextmanager
def serving(arguments, **environment):
    """Yields the server's address, and checks that SIGTERM ends it cleanly."""
    command = [sys.executable, "-W", "default::ResourceWarning", *arguments]
    log = []
    with subprocess.Popen(
        command, cwd=ROOT, env=child_environment(**environment), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            for line in server.stderr:
                log.append(line)
                if address := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
            else:
                pytest.fail("".join(log))
            reader = threading.Thread(target=log.extend, args=(server.stderr,))
            reader.start()
            yield address[0]
            server.terminate()
            # uvicorn ends by raising the signal again.
            assert server.wait(60) in (0, -15)
            reader.join()
        finally:
            server.kill()
    assert not re.search("Traceback|never closed", "".join(log)), "".join(log)


@pytest.fixture(scope="module")
def pixels():
    with np.load(ROOT / "examples" / "digits.npz") as data:
        return data["pixels"][:40]


@pytest.mark.slow
def test_fastapi_answers_concurrent_clients_as_the_model_does(pixels):
    async def main(address):
        async with await aiotf.Model.load(ROOT / "examples" / "digits_model") as model:
            expected = await model.predict(pixels)
        async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as client:
            images = [*pixels.tolist(), [1.0, 2.0]]
            *good, bad = await asyncio.gather(*(client.post("/classify", json={"pixels": image}) for image in images))
            seven = await client.post("/classify/image", files={"image": (ROOT / "examples/digit.png").read_bytes()})
            huge = await client.post("/classify/image", files={"image": bytes(10_000_000)})
        assert (seven.json()["digit"], huge.status_code) == (7, 413)
        assert [response.json()["digit"] for response in good] == expected["digit"].tolist()
        found = [response.json()["probability"] for response in good]
        np.testing.assert_allclose(found, expected["probabilities"].max(axis=1), atol=1e-5)
        assert bad.status_code == 422

    with serving(FASTAPI, DEADLINE="60") as address:
        asyncio.run(main(address))


@pytest.mark.slow
def test_the_fastapi_services_own_tests_pass():
    command = [sys.executable, "-m", "pytest", "examples/test_fastapi_app.py"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0 and "10 passed" in finished.stdout, finished.stdout + finished.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="tokenizers needs Python 3.11")
def test_the_text_services_own_tests_pass(tmp_path):
    command = [sys.executable, "-m", "pytest", "examples/test_text_stream_app.py"]
    environment = child_environment(TINY_DECODER=str(run_tensorflow("sequences", tmp_path) / "decoder"))
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0 and "14 passed" in finished.stdout, finished.stdout + finished.stderr


@pytest.mark.slow
def test_hypercorn_on_trio_answers_beside_a_run_that_it_then_stops():
    async def main(address):
        async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as client:
            endless = asyncio.ensure_future(client.get(f"/harmonic/{10**15}"))
            for terms in 0, 1, 1000:
                answer = (await client.get(f"/harmonic/{terms}")).json()
                assert answer["sum"] == pytest.approx(math.fsum(1 / n for n in range(1, terms + 1)))
            assert (await client.get(f"/harmonic/{10**400}")).status_code == 400
            assert (await endless).status_code == 504

    # The server's close waits for its runs, so its clean end shows that the endless one was stopped.
    with serving(["examples/hypercorn_trio_app.py", "0"]) as address:
        asyncio.run(main(address))
