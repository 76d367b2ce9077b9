"""Exports a DistilBERT classifier as Hugging Face does, with `save_pretrained`, into the folder given.

`make build/distilbert` runs it in an environment of its own, since transformers needs TensorFlow 2.19 and Keras 2.
"""

import sys
import tempfile
from pathlib import Path

from transformers import TFAutoModelForSequenceClassification

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        model = TFAutoModelForSequenceClassification.from_pretrained(REPOSITORY, use_safetensors=True)
        model.save_pretrained(scratch, saved_model=True)
        Path(scratch, "saved_model", "1").rename(folder)
