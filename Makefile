PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all lint format image-test locks

demo: $(READY)
	$(BIN)/resnet-trainer train --gin_file demo.gin --model_dir runs/demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-all: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.cloudbuild cloudbuild.yaml

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

image-test:
	tests/container/image_test.sh cpu

locks: $(READY)
	UV=$(BIN)/uv requirements/lock.sh

$(READY): requirements/dev.txt setup.cfg
	@$(PYTHON) -c 'import sys; sys.version_info[:2] in [(3, 11), (3, 12)] or sys.exit("Python 3.11 or 3.12 is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -r requirements/dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
