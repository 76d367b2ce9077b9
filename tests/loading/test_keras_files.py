"""`Model.load` on .keras and .h5 files, which a child process exports."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import aiotf
from aiotf import errors
from tests.support import calls, run_tensorflow, until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return run_tensorflow("keras_files", tmp_path_factory.mktemp("keras_files"))


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """`shadow(source)` gives the child that as its package h5py, which is the first that it imports."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "model.keras").touch()
    return (tmp_path / "h5py.py").write_text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequential.h5", "functional.keras"])
async def test_it_answers_as_in_keras_and_by_keras_names(files, temporary, name):
    inputs, expected = pickle.loads((files / "answers.pickle").read_bytes())[name]
    async with await aiotf.Model.load(files / name) as model:
        assert not os.listdir(temporary)
        assert model.path == files / name
        for output, wanted in zip((await model.predict(inputs)).values(), expected, strict=True):
            np.testing.assert_allclose(output, wanted, atol=1e-5)
    assert not {"keras", "tensorflow"} & sys.modules.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("custom.keras", "custom layer or function 'Doubler'.*custom_objects"),
        ("custom.h5", "custom layer or function 'Doubler'.*custom_objects"),
        ("lambda.keras", "safe mode.*If you trust"),
        ("lambda.h5", "safe mode.*If you trust"),
        ("only.weights.h5", "only weights.*load_weights"),
        ("keras2.h5", "Keras 2 wrote it.*time_major.*tf_keras"),
    ],
)
async def test_what_keras_cannot_read_gets_a_remedy(files, temporary, name, cause):
    with pytest.raises(errors.InvalidArgumentError, match=f"{name}.*{cause}.*export") as raised:
        await aiotf.Model.load(files / name)
    assert len(str(raised.value)) < 800
    assert not os.listdir(temporary)


@pytest.mark.everywhere
async def test_a_damaged_file_a_missing_package_and_a_crash_are_told_apart(shadow, tmp_path, temporary):
    with pytest.raises(errors.DataLossError, match="damaged, cut short, or not a Keras file"):
        await aiotf.Model.load(tmp_path / "model.keras")
    shadow("raise ModuleNotFoundError('No module named h5py')")
    with pytest.raises(errors.FailedPreconditionError, match=r"needs Keras.*pip install"):
        await aiotf.Model.load(tmp_path / "model.keras")
    shadow("import os; print('last words', flush=True); os._exit(9)")
    with pytest.raises(errors.InternalError, match=r"status 9.*last words"):
        await aiotf.Model.load(tmp_path / "model.keras")
    assert not os.listdir(temporary)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_cancel_or_a_timeout_ends_the_child(shadow, tmp_path, temporary, monkeypatch, how):
    children, start_child = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start_child(*a, **k)) or children[-1])
    shadow("import time; time.sleep(600)")
    async with calls() as start:
        load = await start(aiotf.Model.load, tmp_path / "model.keras", timeout=0.5 if how == "timeout" else None)
        if how == "cancel":
            await until(lambda: children)
            load.cancel()
        assert isinstance(await load.outcome(), str if how == "cancel" else errors.DeadlineExceededError)
    await until(lambda: all(child.returncode for child in children) and not os.listdir(temporary))


@pytest.mark.slow
@pytest.mark.posix
async def test_the_child_does_not_outlive_a_parent_that_is_killed(shadow, tmp_path, temporary):
    shadow(f"import time; open({str(tmp_path / 'started')!r}, 'w').close(); time.sleep(600)")
    source = f"import aiotf, asyncio; asyncio.run(aiotf.Model.load({str(tmp_path / 'model.keras')!r}))"
    with subprocess.Popen([sys.executable, "-c", source]) as parent:
        await until((tmp_path / "started").exists)
        parent.kill()
    await until(lambda: not [path for path in temporary.rglob("*") if path.is_file()])
