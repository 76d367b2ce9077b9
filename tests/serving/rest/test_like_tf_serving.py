"""Corners of the REST API: odd outputs, a graph's failures, defaults and mount points."""

import httpx
import numpy as np
import pytest

from aiotf import errors
from aiotf.serving import create_app
from aiotf.serving._requests.errors import describe_failure
from tests.support.serving import direct_client

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(deployments):
    async with direct_client(create_app({"m": deployments / "oddities"}, warmup=None)) as client:
        yield client


async def predict(client, signature, **request):
    response = await client.post("/v1/models/m:predict", json={"signature_name": signature, **request})
    return response.status_code, response.json()


async def test_instances_get_one_prediction_each_or_a_400(client):
    for signature, instances in [
        ("ragged", ["a b c", "d"]),
        ("ragged", ["a b", "c"]),  # three words and three row splits
        ("ragged", ["hello world"]),
        ("sparse", [[1, 0], [0, 1]]),  # two indices, two values and two axes
        ("total", [[1, 2]]),
        ("mean", [[1, 2], [3, 4]]),  # two columns
        ("flat", [[1, 2], [3, 4]]),
    ]:
        status, answer = await predict(client, signature, instances=instances)
        assert (status, "cannot be split into rows" in answer["error"]) == (400, True), signature
        assert (await predict(client, signature, inputs=instances))[0] == 200


async def test_a_graphs_failure_has_tf_servings_status(client, tmp_path):
    assert (await predict(client, "read", inputs=str(tmp_path / "absent")))[0] == 404
    status, answer = await predict(client, "unset", inputs=[[1, 2]])
    assert (status, "Could not find variable" in answer["error"]) == (400, True)
    assert (await predict(client, "broadcast", inputs=np.ones((2, 1) * 4).tolist()))[0] == 501
    rarer = errors.ResourceExhaustedError, errors.AbortedError, errors.DataLossError, errors.ForkError
    assert [describe_failure(kind("why")).status for kind in rarer] == [429, 409, 500, 500]


async def test_an_extra_key_is_ignored_in_inputs_but_not_in_instances(client):
    assert await predict(client, "", inputs={"x": [[1, 2]], "id": "a"}) == (200, {"outputs": [[11, 12]]})
    status, answer = await predict(client, "", instances=[{"x": [1, 2], "id": "a"}])
    assert (status, "Unknown input 'id'" in answer["error"]) == (400, True)


async def test_metadata_lists_defaults(client):
    signatures = (await client.get("/v1/models/m/metadata")).json()["metadata"]["signature_def"]["signature_def"]
    by = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [], "unknown_rank": False}, "float_val": [10]}
    assert (signatures["serving_default"]["defaults"], signatures["mean"]["defaults"]) == ({"by": by}, {})


async def test_any_mount_point_works_whether_or_not_the_path_includes_it(models):
    async with create_app({"m": models / "times_two"}) as app:
        for root in "/api", "/api/", "/", "/v1", "/v1/", "/v1/models", "/health":
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app, root_path=root)) as client:
                for prefix in "", root, root.rstrip("/"):
                    for path in "/v1/models/m", "/health":
                        assert (await client.get(f"http://app{prefix}{path}")).is_success, (root, prefix, path)
