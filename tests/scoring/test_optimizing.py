"""`aiotf predict --optimize` takes its samples from the job's own records."""

import logging
import shutil
from pathlib import Path

import numpy as np

import aiotf
from tests.support import ROOT
from tests.support.command_line import saved


def test_a_folder_of_images_is_optimized_though_its_first_file_is_none(predict, caplog):
    graph, chance = aiotf.Graph(), np.random.default_rng(0)
    image = graph.op("DecodePng", graph.placeholder("string", [], name="image"), channels=3)
    pixels = graph.op("ExpandDims", graph.op("Cast", image, DstT="float32"), 0)
    kernel = graph.constant(chance.random((3, 3, 3, 4), np.float32))
    features = graph.op("Conv2D", pixels, kernel, strides=[1] * 4, padding="SAME") * graph.constant(
        np.float32([1, 2, 3, 4])
    )
    graph.op("Mean", features, [0, 1, 2], name="y")
    Path("model.pb").write_bytes(graph.to_graph_def())
    saved("images/about.txt", "no image")
    shutil.copy(ROOT / "examples" / "digit.png", "images")

    arguments = "images", "--inputs=image", "--outputs=y", "--on-error=record"
    plain = predict(*arguments, model="model.pb")
    with caplog.at_level(logging.INFO, "aiotf"):
        optimized = predict(*arguments, "--optimize", model="model.pb")
    # Which plan wins depends on timing. Either verdict shows that both ran on a sample.
    assert caplog.text.count("Optimized 'serving_default'") + caplog.text.count("it was no faster") == 1
    assert optimized.column("error") == plain.column("error")
    np.testing.assert_allclose(optimized.column()[1], plain.column()[1], rtol=1e-5)
