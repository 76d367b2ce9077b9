"""Ray Data inference over a dataset, with an aiotf model in each actor: `python examples/ray_data.py [FOLDER]`.

With FOLDER, the predictions are written there as Parquet.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from ray_local import local_ray  # isort: split

import numpy as np
import ray.data

import aiotf

HERE = Path(__file__).parent.absolute()
ACTORS = 2


class Classify:
    def __init__(self, path: str) -> None:
        # A model belongs to no loop, so one loaded here serves the loop on which Ray calls the actor.
        # It lasts as long as the actor's process.
        self.model = asyncio.run(aiotf.Model.load(path))

    async def __call__(self, batch: dict[str, np.ndarray]) -> AsyncIterator[dict[str, np.ndarray]]:
        outputs = await self.model.predict(batch["pixels"])
        process = np.full(len(batch["id"]), os.getpid())
        yield {"id": batch["id"], "label": batch["label"], "digit": outputs["digit"], "process": process}


if __name__ == "__main__":
    with np.load(HERE / "digits.npz") as data:
        examples = enumerate(zip(data["pixels"], data["labels"], strict=True))
        rows = [{"id": index, "pixels": pixels, "label": label} for index, (pixels, label) in examples]
    with local_ray(cpus=ACTORS + 1):
        predictions = (
            ray.data.from_items(rows, override_num_blocks=16)
            .map_batches(
                Classify,
                fn_constructor_args=(str(HERE / "digits_model"),),
                batch_size=16,
                compute=ray.data.ActorPoolStrategy(size=ACTORS),
            )
            .materialize()
        )
        if len(sys.argv) > 1:
            predictions.write_parquet(os.path.abspath(sys.argv[1]))
        right = [row["digit"] == row["label"] for row in predictions.iter_rows()]
    print(f"Accuracy: {np.mean(right):.1%} on {len(right)} digits")
