"""A peer for bench_serving: mosec, batching into `Session.run`, with orjson.

Run as `python -m benchmarks.serve_mosec PORT WORKERS WAIT_MS`.
"""

import os
import sys

import numpy as np
import orjson

from benchmarks import models

if __name__ == "__main__":
    # mosec reads these as it is imported. Its own default address is every interface.
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=sys.argv[1], MOSEC_LOG_LEVEL="error")

import mosec


class Predict(mosec.Worker):
    def __init__(self):
        from benchmarks import peers  # only the workers need TensorFlow

        self.run = peers.blocking_calls(str(models.path_of("mlp")))["Session.run"]

    def deserialize(self, data):
        return np.array(orjson.loads(data)["instances"], np.float32)

    def forward(self, requests):
        outputs = self.run(np.concatenate(requests))
        return [outputs[index : index + 1] for index in range(len(requests))]

    def serialize(self, data):
        return orjson.dumps({"predictions": data}, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    workers, wait = map(int, sys.argv[2:])
    server = mosec.Server()
    server.append_worker(Predict, num=workers, max_batch_size=64, max_wait_time=wait, route="/v1/models/mlp:predict")
    server.run()
