PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
# The stages call `warplab` by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test test-slow install

run: .venv/.installed
	WARPLAB_QUIET_SUMMARY=1 $(BIN)/dvc repro
	@echo
	@cat reports/summary.txt
	@echo
	@echo 'To activate the environment: source $(BIN)/activate'

test: MARK = not slow
test-slow: MARK = slow
test test-slow: install
	$(BIN)/python -m compileall -q src  # otherwise each process may compile it again
	$(BIN)/pytest --numprocesses auto --dist loadfile -m '$(MARK)'

install: .venv/.installed-dev

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	@touch $@ .venv/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("warplab needs Python 3.14 or newer; name one, as in: make run PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	@# A bare `mlflow ui` would send telemetry.
	@echo 'import os; os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/no-telemetry.pth"
