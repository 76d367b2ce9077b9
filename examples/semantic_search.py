"""Finds the sentence nearest in meaning to each question, with all-MiniLM-L6-v2.

make build/minilm    # once: runs export_minilm.py
pip install "tokenizers>=1"
python examples/semantic_search.py [QUESTION ...]
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import aiotf

MODEL = Path(__file__).parent.parent / "build" / "minilm"

SENTENCES = [
    "Knead the dough and leave it to rise overnight.",
    "The last train to the airport leaves at midnight.",
    "Forgotten passwords can be reset from the login page.",
    "Jupiter has more than twice the mass of all the other planets together.",
    "Puppies need their first vaccination at about eight weeks.",
]
QUESTIONS = ["How do I bake bread?", "I can't get into my account", "When should my dog see a vet?"]


def load_tokenizer() -> CompiledTokenizer:
    tokenizer = Tokenizer.from_file(str(MODEL / "tokenizer.json"))
    tokenizer.padding = None  # a batch is padded only as far as its longest text
    return tokenizer.compile()


async def embed_all(tokenizer: CompiledTokenizer, texts: list[str]) -> np.ndarray:
    """One call for each text. The model ignores token 0, so texts of any length may share a batch."""
    batching = aiotf.Batching(max_size=64, pad_values={"token_ids": 0})
    async with await aiotf.Model.load(MODEL, batching=batching) as model:
        results = await asyncio.gather(*(model.predict([tokenizer.encode(text).ids]) for text in texts))
    return np.concatenate([outputs["embedding"] for outputs in results])


if __name__ == "__main__":
    if not MODEL.is_dir():
        sys.exit(f"There is no model at {MODEL}. Run `make build/minilm` first.")
    questions = sys.argv[1:] or QUESTIONS
    embeddings = asyncio.run(embed_all(load_tokenizer(), SENTENCES + questions))
    similarities = embeddings[len(SENTENCES) :] @ embeddings[: len(SENTENCES)].T
    for question, scores in zip(questions, similarities, strict=True):
        print(f"{question} -> {SENTENCES[scores.argmax()]} ({scores.max():.2f})")
