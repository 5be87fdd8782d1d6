PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-deploy test-frameworks test-gpu test-jobs test-slow lint generate bench bench-details example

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

# In your own environment, since the build of torch must suit the machine.
test-gpu:
	$(PYTHON) -m pip install --quiet --editable . ml-dtypes psutil pytest pytest-timeout transformers
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) benchmarks/bench_gpu.py

generate: .venv/deploy.stamp
	$(BIN)/python tools/generate.py

test-slow: .venv/dev.stamp
	$(BIN)/pytest -m slow

lint: .venv/frameworks.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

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
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# torch goes first, or transformers could pull in another release.
.venv/dev.stamp: .venv/core.stamp
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[dev]'
	touch $@

.venv/frameworks.stamp: .venv/dev.stamp
	$(PIP) --editable '.[frameworks-dev]'
	touch $@

.venv/deploy.stamp: .venv/dev.stamp
	$(PIP) --editable '.[deploy-dev]'
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .venv @grafana/schema@11.6.0 typescript@5.8.3
	touch $@
