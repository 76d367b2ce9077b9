"""The examples with pretrained models. `make test-pretrained` downloads and exports those, then runs this."""

import asyncio
import json
import subprocess
import sys

import httpx
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples.semantic_search import QUESTIONS, SENTENCES, embed_all, load_tokenizer
from tests.support import ROOT, child_environment, run_tensorflow
from tests.support.gpt2 import greedy_tokens
from tests.system.test_web_examples import serving


def test_padded_batches_match_tensorflow_on_each_text_alone(tmp_path):
    expected = np.load(run_tensorflow("minilm", tmp_path, cached=False) / "embeddings.npy")
    found = asyncio.run(embed_all(load_tokenizer(), (SENTENCES + QUESTIONS) * 20))
    np.testing.assert_allclose(found, np.tile(expected, (20, 1)), atol=1e-5)


def test_the_example_finds_the_sentence_that_answers_each_question():
    command = [sys.executable, "examples/semantic_search.py"]
    output = subprocess.run(command, cwd=ROOT, env=child_environment(), capture_output=True, text=True, check=True)
    for line, word in zip(output.stdout.splitlines(), ["dough", "passwords", "Puppies"], strict=True):
        assert word in line


def test_the_text_service_streams_the_greedy_tokens_of_another_implementation():
    prompts, count = ["Hi", "The best thing about trains is", "In 1905, a clerk in Zürich wrote four papers that"], 8

    async def ask_together(address):
        async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=120) as client:
            asks = (client.post("/generate", json={"prompt": prompt, "max_tokens": count}) for prompt in prompts)
            return await asyncio.gather(*asks)

    with serving(["-m", "uvicorn", "text_stream_app:app", "--app-dir", "examples", "--port", "0"]) as address:
        responses = asyncio.run(ask_together(address))
    stored = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    weights = {name.removeprefix("transformer."): value.astype(np.float64) for name, value in stored.items()}
    tokenizer = Tokenizer.from_file(str(ROOT / "build" / "distilgpt2" / "tokenizer.json")).compile()
    for prompt, response in zip(prompts, responses, strict=True):
        *pieces, end = (json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1])
        expected = tokenizer.decode(greedy_tokens(weights, 12, tokenizer.encode(prompt).ids, count))
        assert ("".join(piece["text"] for piece in pieces), end) == (expected, {"end": "length"})
