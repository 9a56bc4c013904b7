PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv-peers/.ready
SKYPILOT := .venv-skypilot/.ready
COMPILERS := .venv-accelerators/.ready
TPU_COMPILER := .venv-accelerators/.ready-tpu

.PHONY: demo test test-all lint format bench start-up accelerators image-test locks

demo: $(READY)
	$(BIN)/resnet-trainer train --gin_file demo.gin --model_dir runs/demo

# A third worker uses the cores while a test waits for a lock or a time-out.
test: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow"

test-all: $(READY) $(SKYPILOT)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.cloudbuild cloudbuild.yaml
	$(BIN)/kubernetes-validate --strict deploy/kubernetes.yaml

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY) $(PEERS)
	@test -d "$(JPEGS)" || { echo "Name a folder of ImageNet's JPEGs: make bench JPEGS=FOLDER"; exit 2; }
	$(BIN)/python -m benchmarks.input_speed "$(JPEGS)" --save
	$(BIN)/python -m benchmarks.decoded_scale "$(JPEGS)"
	$(BIN)/python -m benchmarks.augmentation "$(JPEGS)" --only speed
	$(BIN)/python -m benchmarks.step_speed
	$(BIN)/python -m benchmarks.cpu_speed
	$(BIN)/python -m benchmarks.cpu_speed --precision mixed_bfloat16
	$(BIN)/python -m benchmarks.loop_speed "$(JPEGS)"
	$(BIN)/python -m benchmarks.step_cost

START_UP := $(BIN)/python -m benchmarks.start_up "$(JPEGS)"
MILD := --gin_file recipes/mosaic_mild.gin
ONE_SIZE := --gin_param Input.start_image_size=None
start-up: $(READY)
	$(START_UP) a100:1 $(MILD) --save 1 $(ONE_SIZE)
	$(START_UP) a100:2 $(MILD) --save 4
	$(START_UP) a100:8 $(MILD) --save 4
	$(BIN)/python -m benchmarks.host_step v100:1
	$(BIN)/python -m benchmarks.host_step v100:8

TARGETS ?= v100 t4 a10g l4 l40s a100 h100 tpu-v2 tpu-v3 tpu-v4 tpu-v5e tpu-v6e
COMPILE := $(BIN)/python -m benchmarks.accelerators --save
accelerators: $(READY)
	$(COMPILE) v100 --program evaluation
	$(COMPILE) v100 --alone --plain --gin_file recipes/rsb_a2.gin
	$(COMPILE) v100 --alone --gin_file recipes/resnet_rs50.gin
	$(COMPILE) $(TARGETS) --alone --plain
	$(COMPILE) $(TARGETS)

image-test:
	tests/container/image_test.sh cpu

locks: $(READY)
	UV=$(BIN)/uv requirements/lock.sh

$(READY): requirements/dev.txt setup.cfg
	@$(PYTHON) -c 'import sys; sys.version_info[:2] in [(3, 11), (3, 12), (3, 13)] or sys.exit("Python 3.11 to 3.13 is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps -r requirements/dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(PEERS): benchmarks/peers/requirements.txt benchmarks/peers/composer.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r $<
	.venv-peers/bin/python -m pip install --quiet --no-deps -r benchmarks/peers/composer.txt
	touch $@

$(SKYPILOT): requirements/skypilot.txt
	$(PYTHON) -m venv .venv-skypilot
	.venv-skypilot/bin/python -m pip install --quiet -r $<
	touch $@

$(COMPILERS): benchmarks/accelerators/requirements.txt
	$(PYTHON) -m venv .venv-accelerators
	.venv-accelerators/bin/python -m pip install --quiet --no-deps -r $<
	touch $@

$(TPU_COMPILER): $(COMPILERS) requirements/tpu.txt
	.venv-accelerators/bin/python -m pip install --quiet --no-deps $$(grep ^libtpu== requirements/tpu.txt)
	touch $@
