# Every target does its own set-up, inside this folder: .venv for Python, .tools for programs.
# Neither torch 2.13 nor FBGEMM has a build for Python 3.15.
PYTHON ?= python$(file < .python-version)
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
FBGEMM ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),fbgemm-gpu,fbgemm-gpu-cpu)==1.8.0
FETCH := $(BIN)/python scripts/fetch.py

.PHONY: demo test test-stores soak lint e2e e2e-full bench gpu gpu-present dist bytecode

demo: .venv/.train
	$(BIN)/deltadeck demo

test: bytecode .tools/minio/bin/minio .tools/valkey/bin/valkey-server
	$(BIN)/pytest -n 2 --dist loadgroup -m "not soak and not emulated"

test-stores: .venv/.dev .tools/seaweedfs/bin/weed .tools/azurite/node_modules/azurite
	$(BIN)/pytest tests/store -m emulated

soak: .venv/.dev .tools/minio/bin/minio .tools/valkey/bin/valkey-server
	$(BIN)/pytest -m soak -s

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: .venv/.dev
	$(BIN)/pytest e2e -m "not full"

e2e-full: .venv/.dev
	$(BIN)/pytest e2e

bench: bytecode .tools/minio/bin/minio .tools/peers
	$(BIN)/python -m benchmarks.checkpointing $(BENCH)
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.restoring --page docs/restoring.md
	$(BIN)/python -m benchmarks.metadata
	$(BIN)/python -m benchmarks.stores

gpu: gpu-present .venv/.dev
	$(BIN)/python -m benchmarks.gpu

gpu-present:
	@nvidia-smi -L >/dev/null 2>&1 \
		|| { echo "make gpu needs an NVIDIA GPU, and this machine has none." >&2; exit 1; }

dist: .venv/.train .tools/helm/bin/helm
	$(PIP) build
	$(BIN)/python -m build --outdir dist
	.tools/helm/bin/helm package charts/deltadeck --destination dist

# An installed package has this. Without it, every sidecar and merge would compile its source.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q deltadeck sidecar operator

.venv/.train: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) --editable '.[train]'
	touch $@

.venv/.dev: .venv/.train requirements-dev.txt
	$(PIP) --editable '.[all]' --requirement requirements-dev.txt '$(FBGEMM)'
	$(PIP) --no-deps torchrec==1.8.0
	touch $@

.venv/.fetch: | .venv/.train
	$(PIP) py-rattler
	touch $@

# $(call program,PACKAGE): link the program from PATH, or else fetch it from conda-forge.
define program
	@if command -v $(@F) >/dev/null; then mkdir -p $(@D) && ln -sf "$$(command -v $(@F))" $@; \
	else $(FETCH) $(abspath $(@D)/..) $(1); fi
endef

.tools/minio/bin/minio: | .venv/.fetch
	$(call program,minio-server)

.tools/valkey/bin/valkey-server: | .venv/.fetch
	$(call program,valkey-server)

.tools/helm/bin/helm: | .venv/.fetch
	$(call program,kubernetes-helm)

# These two never come from PATH, since their releases matter.
.tools/seaweedfs/bin/weed: | .venv/.fetch
	$(FETCH) .tools/seaweedfs seaweedfs=4.18

.tools/azurite/node_modules/azurite: | .venv/.fetch
	$(FETCH) .tools/node nodejs=26
	PATH="$(abspath .tools/node/bin):$$PATH" npm install --prefix .tools/azurite \
		--ignore-scripts --no-audit --no-fund --loglevel error azurite@3.38.0

# Apart from .venv, since the product needs none of them.
.tools/peers: | .venv/.dev
	$(PIP) --target $@ --no-warn-conflicts 'dlrover[k8s]'
	$(PIP) --target $@ --no-deps s3torchconnector s3torchconnectorclient \
		runai-model-streamer runai-model-streamer-s3 humanize
