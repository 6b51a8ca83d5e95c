PYTHON ?= python3
BIN := .venv/bin
CORE := CMakeLists.txt $(shell find csrc -type f)
CXX_FILES := $(filter %.h %.cpp,$(CORE))
# CI sets WERROR=ON. It is off here, so that a newer compiler's warnings cannot stop an install.
WERROR ?= OFF
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-slow lint format docs proto sanitize bench gpu-check clean

install: .venv/core-$(WERROR).stamp

.venv/dependencies.stamp: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet -c constraints.txt --group dev
	touch $@

.venv/core-$(WERROR).stamp: .venv/dependencies.stamp $(CORE)
	rm -f .venv/core-*.stamp
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-build-isolation --editable . \
		-Cbuild-dir=build/core -Ccmake.define.LONGTAIL_TEST_VARIANT=ON \
		-Ccmake.define.LONGTAIL_WERROR=$(WERROR) -Cinstall.strip=false
	touch $@

demo: install
	$(BIN)/longtail demo

# The workers share cores, so a thread that spun while it waited would hold another up.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(BIN)/python -m pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

docs: install
	$(BIN)/python tests/reference.py

proto: install
	$(BIN)/python -m grpc_tools.protoc -I src/longtail/serving/server protocol.proto \
		--descriptor_set_out=src/longtail/serving/server/protocol.binpb

sanitize: install
	tests/sanitize.sh address,undefined tests/table tests/nn tests/optim tests/checkpoint \
		tests/storage tests/data tests/models/test_fused.py tests/serving/test_rows.py \
		tests/serving/test_bodies.py tests/serving/test_steps.py tests/retrieval/test_search.py \
		tests/context/test_stores.py tests/distributed/test_wire.py
	tests/sanitize.sh thread tests/table/test_concurrency.py -k 'not forked'  # TSan cannot follow a fork.
	tests/sanitize.sh thread tests/storage/test_prefetch.py -k 'not fork'

.venv/peers.stamp: .venv/dependencies.stamp
	$(BIN)/python -m pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0 torchmetrics==1.0.3
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-warn-conflicts \
		iopath lightning-utilities pyre-extensions requests tensordict tqdm vowpalwabbit
	touch $@

bench: install .venv/peers.stamp
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check: install
	OMP_WAIT_POLICY=passive OMP_NUM_THREADS=2 \
		$(BIN)/python -m pytest -n auto --maxprocesses 14 -m cuda --require-cuda tests/device tests/models
	$(BIN)/python -m benchmarks.gpu

clean:
	rm -rf .venv build dist
