PYTHON ?= python3
OUT ?= latents
NPROC ?=
BIN := .venv/bin
SAMPLE := sample/photos.tar
READERS := megatron-energon==7.4.1 mosaicml-streaming==0.13.0 litdata==0.2.78 webdataset==1.0.2
EARLIER := transformers==4.57.6 diffusers==0.36.0
TRAINERS := $(EARLIER) easydict einops imagesize toml==0.10.2 voluptuous
TEST_EXTRAS := sample,urls,formats,video,s3,gs,dedup,hdf5,wandb,lora,dev

# Single quotes keep `$(...)`, `;` and spaces in a path from the shell. wdsprep expands ranges and globs itself.
quote = '$(subst ','\'',$(1))'
SOURCES = $(if $(value SHARDS),$(call quote,$(value SHARDS)),$(SAMPLE))
# One process per GPU unless NPROC says otherwise.
COUNT = $(or $(NPROC),$(shell $(BIN)/python -W ignore -c 'import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 1)'))
LAUNCH = $(if $(filter 1,$(1)),$(BIN)/python,$(BIN)/torchrun --standalone --nproc_per_node=$(1))
FLAGS = --out $(call quote,$(value OUT)) $(if $(value RECIPE),--recipe $(call quote,$(value RECIPE))) $(ARGS)
# If the default VAE cannot be had, the built-in sample gets a stand-in and another --out. A user's own shards never do.
STAND_IN = $(if $(value SHARDS),,$$($(BIN)/python -m scripts.stand_in $(FLAGS)))
PHOTOS = $(if $(value IMAGES),--images $(call quote,$(value IMAGES)))

.PHONY: encode test test-slow test-truth test-trainers test-floors lint bench gpu-report
unexport SHARDS OUT RECIPE IMAGES

encode: .venv/.run $(if $(value SHARDS),,$(SAMPLE))
	$(call LAUNCH,$(COUNT)) -m wdsprep.encode $(SOURCES) $(FLAGS) $(STAND_IN)

test: .venv/.dev
	$(BIN)/pytest -n 2 -m 'not slow' $(ARGS)

test-slow: .venv/.dev .venv/.readers
	$(BIN)/pytest -n 2 -m 'slow and not truth' $(ARGS)

# The stored text of each family against that of transformers 4, which most of the models date from.
test-truth: .venv/.dev .venv/.earlier
	$(BIN)/pytest -m truth tests/truth $(ARGS)

# The trainers' exports against the trainers' own code. MUSUBI_TUNER and SD_SCRIPTS name their checkouts, so CI leaves it out.
test-trainers: .venv/.dev .venv/.trainers
	$(BIN)/pytest -m truth tests/export/trainers $(ARGS)

# The oldest version of each package that setup.cfg allows. It downloads another torch, so CI leaves it out.
test-floors: .venv/.dev
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/floors
	$(BIN)/uv pip install --python .venv/floors --resolution lowest-direct -e '.[$(TEST_EXTRAS)]'
	.venv/floors/bin/pytest -n 2 -m 'not slow' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench .venv/.readers
	$(BIN)/python -m benchmarks $(PHOTOS) $(ARGS)

# This installs nothing, so that it runs with no network: in .venv if `make test` has made one, else in $(PYTHON).
gpu-report:
	$(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_report $(PHOTOS) $(ARGS)

$(SAMPLE): | .venv/.run
	$(BIN)/python scripts/make_sample.py $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e '.[sample,urls,formats,video,hdf5]'
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install -e '.[bench]'
	touch $@

# img2dataset holds webdataset below 0.3, so the tests get 1.0 in a folder of its own.
.venv/.dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e '.[$(TEST_EXTRAS)]'
	$(BIN)/pip install --no-deps --upgrade --target .venv/webdataset-0.2.111 webdataset==0.2.111
	$(BIN)/pip install --no-deps --upgrade --target .venv/webdataset-1.0.2 webdataset==1.0.2
	touch $@ .venv/.run

# Other projects' loaders and the earlier model libraries need other versions of what .venv has, so each set gets an
# environment of its own. A .pth file lets it borrow torch from .venv. pip never changes a package that it finds that way.
site_packages = $(1)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/.readers: PACKAGES = $(READERS)
.venv/.earlier: PACKAGES = $(EARLIER)
.venv/.trainers: PACKAGES = $(TRAINERS)
.venv/.readers .venv/.earlier .venv/.trainers: .venv/.%: .venv/.dev Makefile
	$(BIN)/python -m venv .venv/$*
	$(call site_packages,$(BIN)) > "$$($(call site_packages,.venv/$*/bin))/borrowed.pth"
	.venv/$*/bin/pip install --no-warn-conflicts $(PACKAGES)
	touch $@
