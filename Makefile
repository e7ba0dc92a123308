PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(shell find tfstream -name "*.proto")
INSTALL := -m pip install --quiet

# The core's tests, which need no framework. The longest come first, so that the workers end together.
CORE := tests/client/producer/test_producer.py tests/daemon/test_server.py tests/client/reader/test_reader.py \
	tests/client/replay/test_replay.py tests/client/replay/test_windows.py tests/client/producer/test_states.py \
	tests/schema tests/tfrecord/codec/test_codec.py tests/tfrecord/codec/test_framing.py tests/tfrecord/test_files.py \
	tests/tfrecord/test_damage.py tests/faults/test_writer.py tests/store/write tests/store/test_golden.py \
	tests/wire/test_ingest_client.py tests/test_atomic.py
SLOW_CORE := tests/client/producer/test_endings.py tests/daemon/config/test_config.py tests/daemon/test_auth.py \
	tests/client/selection/test_condition.py tests/client/video/test_frames.py
PYTEST_CORE := -m pytest -n 3 --dist loadfile --no-loadscope-reorder -k 'not (torch or jax_arrays or every_ending)'

.PHONY: run quick test test-oldest test-install test-systemd lint faults bench proto

run: $(VENV)/.run
	$(BIN)/tfstream demo

quick: .venv-quick/.ready
	.venv-quick/bin/python $(PYTEST_CORE) $(CORE) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/python $(PYTEST_CORE) $(SLOW_CORE) $(CORE) $(ARGS)

test-install: $(VENV)/.dev
	PYTHON=$(BIN)/python tests/install.sh

# Needs root, and Debian's mmdebstrap and systemd-container. ARGS=--full adds the slow steps.
test-systemd:
	PYTHON=$(PYTHON) tests/systemd/run.sh $(ARGS)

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
# So the generator is older than any runtime that we support. Its wheels need PYTHON to be 3.10 or 3.11.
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

.venv-quick/.ready: tests/requirements-core.txt pyproject.toml
	$(PYTHON) -m venv .venv-quick
	.venv-quick/bin/python $(INSTALL) --no-compile --editable . --requirement $<
	touch $@

.venv-oldest/.ready: tests/requirements-oldest.txt tests/requirements-core.txt pyproject.toml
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
