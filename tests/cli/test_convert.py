"""`aiotf convert`, and the commands on TF1 checkpoints and Keras files."""

import json
import os
import pickle

import numpy as np
import pytest

from tests.support import run_tensorflow


def test_a_checkpoint_becomes_a_model_that_needs_no_flags(command, trained, tmp_path):
    x, answers = pickle.loads((trained / "answers.pickle").read_bytes())
    source = [trained / "reference" / "model.ckpt-3", "--inputs", "x", "--outputs", "y", "--defaults", "keep_prob=1.0"]
    assert command("convert", *source, tmp_path / "1") == ("", "")
    for model in source, [tmp_path]:
        printed = command("predict", *model, "-", stdin=json.dumps({"x": x[0].tolist()}).encode())[0]
        np.testing.assert_allclose(json.loads(printed)["y"], answers["reference"][0], rtol=1e-5)
    for flags, cause in [
        ([tmp_path / "1"], "exists"),
        ([tmp_path / "2", "--optimize"], "before optimizing"),
        ([tmp_path / "2", "--defaults", "keep_prob"], "NAME=VALUE"),
        ([tmp_path / "2", "--defaults", "keep_prob=all"], "default of 'keep_prob'"),
    ]:
        assert cause in command("convert", *source, *flags, exit_code=1)[1]
    assert os.listdir(tmp_path) == ["1"]


@pytest.mark.slow
def test_a_keras_file_keeps_its_inputs_names(command, tmp_path):
    files = run_tensorflow("keras_files", tmp_path / "files")
    inputs, expected = pickle.loads((files / "answers.pickle").read_bytes())["functional.keras"]
    command("convert", files / "functional.keras", tmp_path / "model")
    row = json.dumps({name: np.asarray(values)[0].tolist() for name, values in inputs.items()})
    printed = command("predict", tmp_path / "model", "-", stdin=row.encode())[0]
    np.testing.assert_allclose(json.loads(printed)["output_1"], expected[1][0], atol=1e-5)
