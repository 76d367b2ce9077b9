PYTHON ?= python3
VENV ?= .venv
EXPORT_VENV ?= build/export-venv
# The oldest Python and TensorFlow that pyproject.toml allows. There is no TensorFlow 2.16.0.
OLDEST_PYTHON ?= PYENV_VERSION=3.10 python3.10
OLDEST_TENSORFLOW := 2.16.1
BIN := $(VENV)/bin
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(IN_PARALLEL)

.PHONY: demo test test-all test-oldest test-windows test-arm test-ray test-pretrained lint bench soak

demo: $(VENV)/.extra-cpu
	$(BIN)/python examples/classify_digits.py

test: $(VENV)/.serving-client
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.serving-client
	$(PYTEST) $(ARGS)

# The tests of `make test`, and the slow ones of the code that rewrites graphs, which depends most on the versions.
test-oldest: OLDEST := VENV=build/oldest-venv PYTHON="$(OLDEST_PYTHON)" PINS="tensorflow-cpu==$(OLDEST_TENSORFLOW)"
test-oldest:
	$(MAKE) test $(OLDEST)
	$(MAKE) test-all $(OLDEST) ARGS="-m slow tests/optimize tests/stopping"

# These two take the tests marked `everywhere`. With ARGS='-m "not slow"' they take those of `make test`.
# Under Wine 8, the extension modules of Polars and of FastAPI's pydantic do not load.
test-windows: LEFT_OUT := $(addprefix --ignore=tests/,asgi/test_cancel_on_disconnect.py model/test_tables.py serving/test_app.py)
test-windows test-arm: test-%: $(VENV)/.extra-test
	$(BIN)/python -m pip install --quiet uv
	PATH="$(abspath $(BIN)):$$PATH" tests/platforms/$*.sh -m pytest $(IN_PARALLEL) -m everywhere $(LEFT_OUT) $(ARGS)

# A real S3 server. Without it, the tests of s3:// skip.
build/minio/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/minio --channel conda-forge minio-server

# Ray's servers are kept in a network namespace that has only loopback.
test-ray: $(VENV)/.extra-test $(VENV)/.extra-ray
	$(BIN)/python -m tests.support.loopback $(BIN)/python -m pytest tests/system/check_ray.py $(ARGS)

test-pretrained: $(VENV)/.extra-test build/minilm build/distilgpt2
	$(BIN)/python -m pip install --quiet safetensors
	$(BIN)/python -m pytest tests/system/check_pretrained.py $(ARGS)

# keras-hub needs an older Keras, so it gets an environment of its own. Its dependencies would bring
# tensorflow-text, which the export does not use, and with that a second TensorFlow.
build/minilm:
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/python -m pip install --quiet --editable ".[cpu]" keras==3.15.1 huggingface_hub kagglehub \
		regex safetensors sentencepiece tokenizers
	$(EXPORT_VENV)/bin/python -m pip install --quiet --no-deps "keras-hub==0.32.*"
	$(EXPORT_VENV)/bin/python examples/export_minilm.py $@.partial
	mv $@.partial $@

build/distilgpt2: | $(VENV)/.extra-test
	$(BIN)/python -m pip install --quiet huggingface_hub safetensors
	$(BIN)/python examples/export_gpt2.py $@.partial
	mv $@.partial $@

# Hugging Face's own TensorFlow classes need Keras 2, and later releases of transformers cannot read these weights.
# tf-keras would bring a second TensorFlow.
build/distilbert:
	$(PYTHON) -m venv $@-venv
	$@-venv/bin/python -m pip install --quiet "tensorflow-cpu==2.19.*" "transformers==4.49.*" safetensors==0.5.3
	$@-venv/bin/python -m pip install --quiet --no-deps "tf-keras==2.19.*"
	$@-venv/bin/python benchmarks/export_distilbert.py $@

lint: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.extra-test
	$(BIN)/python -m tests.soak $(ARGS)

# TF Serving's own gRPC client, for the tests. Its dependencies would bring a second TensorFlow.
$(VENV)/.serving-client: $(VENV)/.extra-test
	$(BIN)/python -m pip install --quiet --no-deps tensorflow-serving-api
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[cpu,$*]" $(PINS)
	touch $@
