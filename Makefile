PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-deploy test-slow lint generate bench example

demo: .venv/core.stamp
	$(BIN)/gradvitals demo

test: .venv/dev.stamp
	$(BIN)/pytest

test-deploy: .venv/deploy.stamp
	PATH="$$PATH:$(CURDIR)/.venv/tools/bin:$(CURDIR)/.venv/node_modules/.bin" $(BIN)/pytest tests/deploy

generate: .venv/deploy.stamp
	$(BIN)/python tools/generate.py

test-slow: .venv/dev.stamp
	$(BIN)/pytest -m slow

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/dev.stamp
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

.venv/deploy.stamp: .venv/dev.stamp
	$(PIP) --editable '.[deploy-dev]'
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .venv @grafana/schema@11.6.0 typescript@5.8.3
	touch $@
