# Each target makes the virtual environments that it needs, under .venv/.
PYTHON ?= python3
MODELS ?= build/models

RELAX := .venv/relax/bin
RELAY := .venv/relay/bin
RELAX_026 := .venv/relax-0.26/bin
FLOORS := .venv/floors/bin
PYTEST := -m pytest -q -n auto --maxprocesses 4
RUN_NOTEBOOK := jupyter-nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False
SDXL_TUTORIAL := tutorials/6-sdxl-decoder.ipynb

.PHONY: demo test test-relax test-relay test-slow test-0.26 test-floors test-models test-minilm test-wheel
.PHONY: lint tutorials tutorial-sdxl operators bench bench-gpu accuracy accuracy-all

demo: .venv/relax/ready
	$(RELAX)/tvm-dtype-passes demo

test: test-relax test-relay

test-relax: .venv/relax/test
	$(RELAX)/python $(PYTEST)

test-relay: .venv/relay/test
	$(RELAY)/python $(PYTEST)

test-slow: test-floors .venv/relax/test .venv/relax/devices .venv/relay/test
	$(RELAX)/python $(PYTEST) -m slow
	$(RELAY)/python $(PYTEST) -m slow

test-0.26: .venv/relax-0.26/test
	$(RELAX_026)/python $(PYTEST) tests/tvm_ir tests/checking \
		$(patsubst %,tests/passes/test_%.py,passes fix_dtypes legalize_bf16 boundary to_mixed_precision)

# The oldest versions that pyproject.toml allows, all together.
test-floors: .venv/floors/ready
	$(FLOORS)/tvm-dtype-passes demo
	$(FLOORS)/python $(PYTEST) tests/cli tests/converting tests/graph \
		$(patsubst %,tests/frontends/test_onnx_%.py,files opsets)

test-models: .venv/relax/torch .venv/relay/torch $(patsubst %,$(MODELS)/%/done,minilm t5 vit)
	MODELS=$(MODELS) $(RELAX)/python -m pytest -q tests/models -m ""
	MODELS=$(MODELS) $(RELAY)/python -m pytest -q tests/models

test-minilm: .venv/relax/torch $(MODELS)/minilm/done
	MODELS=$(MODELS) $(RELAX)/python $(PYTEST) -k "not t5" \
		$(patsubst %,tests/models/test_%.py,proved_bounds real_models torch_export)

test-wheel: .venv/relax/ready
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; rm -rf build/lib; \
	$(RELAX)/pip -q wheel --no-deps -w "$$scratch" .; cd "$$scratch"; \
	$(PYTHON) -m venv env; env/bin/pip -q install ./*.whl; env/bin/tvm-dtype-passes demo

lint: .venv/relax/lint
	$(RELAX)/ruff check .
	$(RELAX)/ruff format --check .
	$(RELAX)/mypy
	$(RELAX)/lint-imports --no-cache

# Runs each notebook, and saves it with its outputs. A name that ends in "relay" runs on Relay.
tutorials: .venv/relax/torch .venv/relax/tutorials .venv/relay/tutorials
	set -e; for notebook in $(filter-out $(SDXL_TUTORIAL),$(wildcard tutorials/*.ipynb)); do \
		case $$notebook in *relay.ipynb) bin=$(RELAY);; *) bin=$(RELAX);; esac; \
		PATH="$(CURDIR)/$$bin:$$PATH" $(RUN_NOTEBOOK) $$notebook; \
	done

# This one takes minutes.
tutorial-sdxl: .venv/relax/torch .venv/relax/tutorials .venv/relax/diffusers
	PATH="$(CURDIR)/$(RELAX):$$PATH" $(RUN_NOTEBOOK) $(SDXL_TUTORIAL)

operators: .venv/relax/test .venv/relay/test
	$(RELAX)/python tests/helpers/operators_page.py
	$(RELAY)/python tests/helpers/operators_page.py

BENCHMARKED := minilm t5 resnet50 distilgpt2 smollm2 smollm2-token sdxl-vae

bench: .venv/relax/torch .venv/relay/test $(BENCHMARKED:%=$(MODELS)/%/done)
	$(RELAX)/pip -q install -r benchmarks/requirements.txt
	$(RELAY)/pip -q install -r benchmarks/requirements.txt
	$(RELAX)/python benchmarks/run.py $(MODELS) --relay-python $(RELAY)/python

bench-gpu: .venv/relax/torch
	$(RELAX)/python benchmarks/gpu.py

accuracy: .venv/relax/modelopt $(patsubst %,$(MODELS)/%/done,minilm t5 resnet50)
	$(RELAX)/python benchmarks/accuracy.py $(MODELS)

# The other figures of docs/accuracy.md.
accuracy-all: accuracy $(patsubst %,$(MODELS)/%-any-length/done,t5 smollm2)
	$(RELAX)/pip -q install -r benchmarks/requirements.txt
	$(RELAX)/python benchmarks/unusual_text.py $(MODELS)
	$(RELAX)/python benchmarks/published_files.py $(MODELS)
	$(RELAX)/python benchmarks/check_reliability.py $(MODELS)

$(MODELS)/sdxl-vae/done: | .venv/relax/torch .venv/relax/diffusers
	$(RELAX)/python benchmarks/export_sdxl.py $(@D)
	touch $@

$(MODELS)/%/done: | .venv/relax/torch
	$(RELAX)/python benchmarks/export.py $(MODELS) $*
	touch $@

.venv/relax/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(RELAX)/pip -q install -e .
	touch $@

.venv/relax-0.26/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(RELAX_026)/pip -q install -e . "apache-tvm<0.27"
	touch $@

.venv/floors/ready: pyproject.toml requirements/test.txt
	$(PYTHON) -m venv $(@D)
	$(FLOORS)/pip -q install -e . -r requirements/test.txt $$($(FLOORS)/python requirements/dependencies.py --floors)
	touch $@

# Relay's TVM takes the place of apache-tvm, as a build of one's own would.
.venv/relay/ready: pyproject.toml requirements/relay.txt
	$(PYTHON) -m venv $(@D)
	$(RELAY)/pip -q install -r requirements/relay.txt $$($(RELAY)/python requirements/dependencies.py)
	$(RELAY)/pip -q install --no-deps -e .
	touch $@

# .venv/ENVIRONMENT/GROUP says that requirements/GROUP.txt is installed there.
.SECONDEXPANSION:
.venv/%: $$(@D)/ready requirements/$$(@F).txt
	$(@D)/bin/pip -q install -r $(lastword $^)
	touch $@
