PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
WHEELS ?= .wheels
SOURCES := $(CURDIR)/agent:$(CURDIR)/collector:$(CURDIR)/kernels:$(CURDIR)/protocol
DEVICE_TESTS := tests/agent/test_clipping.py tests/agent/test_devices.py tests/kernels/test_devices.py tests/zoo

.PHONY: demo test test-deploy test-frameworks test-gpu gpu-wheels test-jobs test-slow lint generate bench bench-details example

demo: .venv/core.stamp
	$(BIN)/gradvitals demo

test: .venv/dev.stamp
	$(BIN)/pytest

test-jobs: .venv/dev.stamp
	$(BIN)/pytest tests/end_to_end tests/parallel

test-deploy: .venv/deploy.stamp
	PATH="$$PATH:$(CURDIR)/.venv/tools/bin:$(CURDIR)/.venv/node_modules/.bin" $(BIN)/pytest tests/deploy

test-frameworks: .venv/frameworks.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest tests/frameworks

# In your own environment, since the build of torch must suit the machine. It installs nothing there and needs no
# network: it runs from the source tree, with any wheels that are in $(WHEELS). STAND_IN=1 rehearses it on the CPU.
test-gpu:
	site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && \
	for wheel in $(wildcard $(WHEELS)/*.whl); do $(PYTHON) -m zipfile --extract "$$wheel" "$$site" || exit; done && \
	export PYTHONPATH="$(SOURCES):$$site$${PYTHONPATH:+:$$PYTHONPATH}" && \
	$(PYTHON) -m pytest -m '$(if $(STAND_IN),not gpu,gpu)' $(DEVICE_TESTS) && \
	$(PYTHON) $(if $(STAND_IN),-c 'import sys; sys.path.insert(0, "benchmarks"); import bench_gpu',benchmarks/bench_gpu.py)

# For a CUDA machine that has Python 3.12 and no pyzmq, and cannot download it.
gpu-wheels:
	rm -f $(WHEELS)/pyzmq-*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --dest $(WHEELS) pyzmq

generate: .venv/deploy.stamp
	$(BIN)/python tools/generate.py

test-slow: .venv/dev.stamp
	$(BIN)/pytest -m slow

lint: .venv/frameworks.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict --python-version 3.12  # for test-gpu, as is ruff's target-version

bench: .venv/frameworks.stamp
	$(BIN)/python benchmarks/bench_table.py

bench-details: .venv/dev.stamp
	$(BIN)/python benchmarks/bench_scan.py
	$(BIN)/python benchmarks/bench_agent.py
	$(BIN)/python benchmarks/bench_ranks.py
	$(BIN)/python benchmarks/bench_forward.py
	$(BIN)/python benchmarks/bench_audit.py
	$(BIN)/python benchmarks/bench_collector.py

example: .venv/dev.stamp
	$(BIN)/python examples/finetune_distilgpt2.py --nan-at 12

.venv/core.stamp: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 is needed: pass PYTHON=python3.15")'
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(PIP) --editable .
	touch $@

.venv/dev.stamp: .venv/core.stamp
	$(PIP) --editable '.[dev]'
	touch $@

.venv/frameworks.stamp: .venv/dev.stamp
	$(PIP) --editable '.[frameworks-dev]'
	touch $@

.venv/deploy.stamp: .venv/dev.stamp
	$(PIP) --editable '.[deploy-dev]'
	node -e 'if (parseInt(process.versions.node) < 26) throw `Node.js 26 is needed, and this is $${process.version}`'
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .venv @grafana/schema@13.2.3 typescript@7.1.2
	touch $@
