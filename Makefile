PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(shell find tfstream -name "*.proto")
INSTALL := -m pip install --quiet

# The tests that need no framework.
CORE := tests/schema/test_values.py tests/tfrecord/codec/test_framing.py tests/tfrecord/test_files.py \
	tests/client/producer/test_producer.py tests/client/producer/test_endings.py tests/client/reader/test_reader.py tests/client/replay/test_replay.py \
	tests/daemon/test_server.py tests/daemon/config/test_config.py tests/daemon/test_auth.py tests/store/test_golden.py

.PHONY: run test test-oldest test-install lint faults bench proto

run: $(VENV)/.run
	$(BIN)/tfstream demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest -n 3 --dist loadfile -k 'not (torch or jax_arrays or every_ending)' $(CORE) $(ARGS)

test-install: $(VENV)/.dev
	PYTHON=$(BIN)/python tests/install.sh

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(VENV)/.dev
	$(BIN)/python -m tests.faults $(ARGS)

bench: $(VENV)/.bench .venv-reverb/.ready
	$(BIN)/python -m benchmarks $(ARGS)

# Generated code refuses a protobuf runtime older than its generator, and TensorFlow pins the runtime.
# So the generator is the oldest that we support. Its wheels need PYTHON to be 3.10 or 3.11.
proto: .venv-proto/.ready
	.venv-proto/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. $(PROTOS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[gymnasium]'
	touch $@

# Compiling every module of the frameworks takes longer than compiling those that the tests import.
$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-compile --editable . --requirement requirements-dev.txt
	touch $@

$(VENV)/.bench: benchmarks/requirements.txt $(VENV)/.dev
	$(BIN)/python $(INSTALL) --requirement $<
	touch $@

.venv-oldest/.ready: tests/requirements-oldest.txt pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(INSTALL) --no-compile --editable . --requirement $<
	touch $@

# Reverb's last release needs an old TensorFlow, and PYTHON to be 3.10 or 3.11.
.venv-reverb/.ready:
	$(PYTHON) -m venv .venv-reverb
	.venv-reverb/bin/python $(INSTALL) --editable . dm-reverb==0.14.0 tensorflow-cpu==2.14.0 'numpy<2'
	touch $@

.venv-proto/.ready:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python $(INSTALL) grpcio-tools==1.49.1 'setuptools<80'
	touch $@
