PYTHON ?= python3
OUT ?= latents
NPROC ?=
BIN := .venv/bin
SAMPLE := sample/photos.tar

# Single quotes keep `$(...)`, `;` and spaces in a path from the shell. wdsprep expands ranges and globs itself.
quote = '$(subst ','\'',$(1))'
SOURCES = $(if $(value SHARDS),$(call quote,$(value SHARDS)),$(SAMPLE))
# One process per GPU unless NPROC says otherwise.
COUNT = $(or $(NPROC),$(shell $(BIN)/python -c 'import torch; print(max(1, torch.cuda.device_count()))'))
LAUNCH = $(if $(filter 1,$(1)),$(BIN)/python,$(BIN)/torchrun --standalone --nproc_per_node=$(1))

.PHONY: encode test lint bench
unexport SHARDS OUT RECIPE IMAGES

encode: .venv/.run $(if $(value SHARDS),,$(SAMPLE))
	$(call LAUNCH,$(COUNT)) -m wdsprep.encode $(SOURCES) --out $(call quote,$(value OUT)) $(if $(value RECIPE),--recipe $(call quote,$(value RECIPE))) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m scripts.bench $(if $(value IMAGES),--images $(call quote,$(value IMAGES))) $(ARGS)

$(SAMPLE): | .venv/.run
	$(BIN)/python scripts/make_sample.py $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e '.[sample,urls,hdf5]'
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install -e '.[bench]'
	touch $@

# img2dataset holds webdataset below 0.3, so the tests get 1.0 in a folder of its own.
.venv/.dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e '.[sample,urls,s3,hdf5,wandb,dev]'
	$(BIN)/pip install --no-deps --upgrade --target .venv/webdataset-0.2.111 webdataset==0.2.111
	$(BIN)/pip install --no-deps --upgrade --target .venv/webdataset-1.0.2 webdataset==1.0.2
	touch $@ .venv/.run
