"""Exports sentence-transformers/all-MiniLM-L6-v2 from Hugging Face as a SavedModel, for semantic_search.py.

`make build/minilm` runs `python examples/export_minilm.py [FOLDER]` in an environment of its own, with
keras-hub 0.32 and Keras 3.15.1: that keras-hub does not import with Keras 3.16.
"""

import shutil
import sys
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf
from huggingface_hub import hf_hub_download

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
FOLDER = Path(__file__).parent.parent / "build" / "minilm"


def export(folder: Path) -> None:
    encoder = keras_hub.models.BertBackbone.from_preset(f"hf://{REPOSITORY}")

    def embed(token_ids):
        # Token 0 is padding. Neither attention nor the mean sees it, so padding a batch changes no answer.
        mask = tf.cast(token_ids != 0, tf.int32)
        inputs = {"token_ids": token_ids, "segment_ids": tf.zeros_like(token_ids), "padding_mask": mask}
        tokens = encoder(inputs)["sequence_output"]
        total = tf.reduce_sum(tokens * tf.cast(mask, tf.float32)[:, :, None], axis=1)
        return {"embedding": tf.math.l2_normalize(total, axis=1)}

    # tf.saved_model.save would write a Keras 3 model whose variables are never restored.
    archive = keras.export.ExportArchive()
    archive.track(encoder)
    archive.add_endpoint("serving_default", embed, [tf.TensorSpec((None, None), tf.int32, name="token_ids")])
    archive.write_out(str(folder), verbose=False)
    shutil.copyfile(hf_hub_download(REPOSITORY, "tokenizer.json"), folder / "tokenizer.json")
    print(f"Exported {REPOSITORY} to {folder}")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
