PYTHON ?= python3
BIN := .venv/bin
FOLDERS := cli core data deployments flows infra tasks testing training
TOOLS := pulumi-core=3.125 pulumi-sdk-python=3.125 opentofu=1.11 \
	terraform-provider-google=7.33 terraform-provider-aws=6.46 terraform-provider-oci=8.3 \
	terraform-provider-azurerm=4.74
NODE_PACKAGES := azurite@3.37.0 @runpod/mcp-server@4.0.0
KUBERNETES := kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns
# Compiling only what is imported, when it is, takes a quarter of the time of compiling it all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: copiers install system-packages tools container-image kubernetes keras weights image run smoke test chaos test-long test-fast test-models test-gpu test-oldest bench bench-gpu .links lint format constraints

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python \
	--constraint constraints.txt --editable

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuflow needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/runs: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[torch]'
	touch $@

run: .venv/runs
	$(BIN)/gpuflow run

# With every extra, and what the tests need.
install: .venv/installed

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[aws,azure,databricks,gcp,kubernetes,llm,mlflow,oci,onnx,torch,vertex]' --group dev
	touch $@ .venv/runs

# The programs that test hosts are made of. Without root they stay missing, and those tests skip.
system-packages:
	@PATH="$$PATH:/usr/sbin:/sbin"; missing=; \
	for program in sshd ssh ip nft sudo shellcheck git openssl systemd-analyze java g++ python3-config podman runc mmdebstrap \
		containerd slurmctld slurmd sbatch munged tcsh; do \
		command -v $$program >/dev/null || missing="$$missing $$program"; \
	done; \
	if [ -n "$$missing" ] && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes \
			--no-install-recommends openssh-server openssh-client iproute2 nftables sudo shellcheck git \
			openssl systemd g++ python3-dev default-jre-headless podman runc mmdebstrap debian-archive-keyring \
			containernetworking-plugins slurmctld slurmd slurm-client munge environment-modules tcsh \
			$$(command -v containerd >/dev/null || echo containerd); \
	fi

# Pulumi, and the vendors' Terraform providers that judge our resources. 2 GB, from conda-forge.
# From npm come Azurite, and the package in which Runpod publishes its API's schemas.
tools:
	@if [ "$$(cat .tools/installed 2>/dev/null)" != '$(TOOLS)' ] && command -v micromamba >/dev/null; then \
		micromamba $$(test -d .tools/conda-meta && echo install || echo create) --yes --quiet \
			--prefix ./.tools --override-channels --channel conda-forge $(TOOLS) && \
		echo '$(TOOLS)' >.tools/installed; \
	fi
	@if [ -e .tools/installed ] && [ ! -e .tools/npm/installed ] && command -v npm >/dev/null; then \
		npm install --silent --ignore-scripts --no-audit --no-fund --prefix .tools/npm $(NODE_PACKAGES) && \
		touch .tools/npm/installed; \
	fi

# A Debian with Python, for the tests of containers.
container-image: system-packages tools
	@if [ ! -e .tools/container.tar ] && [ "$$(id -u)" = 0 ] && command -v mmdebstrap >/dev/null; then \
		mkdir -p .tools && \
		mmdebstrap --quiet --variant=essential --include=python3,python3-pip,libstdc++6 bookworm .tools/new.tar && \
		mv .tools/new.tar .tools/container.tar; \
	fi

# 700 MB, from conda-forge.
kubernetes: tools
	@if [ ! -e .tools/kubernetes/installed ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix ./.tools/kubernetes --override-channels \
			--channel conda-forge $(KUBERNETES) && touch .tools/kubernetes/installed; \
	fi

# TensorFlow is kept out of gpuflow's own environment, where other libraries would import it.
keras: $(BIN)/uv tools
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .tools/keras
	$(BIN)/uv pip install --quiet --python .tools/keras --requirements examples/keras/requirements.txt

# Tests talk to no other host, so this is fetched for them. 47 MB, from Hugging Face.
weights: install tools
	HF_HUB_CACHE=.tools/huggingface $(BIN)/python -c 'from huggingface_hub import hf_hub_download; \
		hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")'

test: install system-packages tools container-image kubernetes
	$(BIN)/pytest -n 3 --dist worksteal
	@echo 'Left out for their length: the tests that only `make chaos`, `test-long` and `test-models` run.'

# A bare Debian for the test hosts that really boot, with the wheels of torch. 4 GB.
image: install system-packages tools
	@if [ ! -e .tools/image/built ] && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
			systemd-container && \
		sh tests/support/host/build_image.sh .tools/image $(BIN)/python; \
	fi

# These tests wait much of the time, so it takes five at once to fill two cores.
chaos: install system-packages tools container-image kubernetes
	$(BIN)/pytest -n 5 --dist worksteal -m chaos

test-long: install system-packages tools container-image kubernetes image keras weights
	$(BIN)/pytest -n 5 --dist worksteal -m long

# On a real account, for at most $2. For example: TARGET=aws
smoke: .venv/runs
	@test -n "$(TARGET)" || { echo 'Name one: make smoke TARGET=gcp, aws, azure, oci, runpod, vertex or databricks'; exit 2; }
	@$(INSTALL) '.[$(TARGET)]'
	@$(BIN)/python tests/smoke.py $(TARGET) $(SET)

test-fast: install
	$(BIN)/pytest -n 2 -m "not slow and not long and not chaos and not models"

# Tests talk to no other host, so the models are fetched for them. 540 MB, from Hugging Face.
test-models: install system-packages tools
	HF_HUB_CACHE=.tools/huggingface $(BIN)/python -c 'from gpuflow.training.formats.hub import fetch_model; \
		[*map(fetch_model, ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"])]'
	$(BIN)/pytest -m models

# Needs no Prefect, so it runs on most GPU machines as they come.
test-gpu: .links
	PYTHONPATH=.links $(PYTHON) -m pytest -m gpu tests/training/trainer

test-oldest: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --editable '.[torch]' scikit-learn \
		torch==2.6.0 torchvision==0.21.0 pytest pytest-timeout
	.venv-oldest/bin/pytest tests/training

# A bucket, and the programs beside which a node's fetch is measured.
copiers: tools
	@test -e .tools/copiers/bin/minio || micromamba create --yes --quiet --prefix ./.tools/copiers \
		--override-channels --channel conda-forge minio-server s5cmd rclone

# All but the first four need root, for their test hosts.
bench: install system-packages tools copiers
	$(INSTALL) . --group bench
	$(BIN)/python benchmarks/start.py
	$(BIN)/python benchmarks/trainers.py
	$(BIN)/python benchmarks/sft.py
	$(BIN)/python benchmarks/tokenising.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/slow_link.py
	$(BIN)/python benchmarks/overlap.py
	$(BIN)/python benchmarks/warm.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/inputs.py
	$(BIN)/python benchmarks/elastic.py

bench-gpu: .links
	PYTHONPATH=$(CURDIR)/.links $(PYTHON) benchmarks/gpu.py
	PYTHONPATH=$(CURDIR)/.links $(PYTHON) benchmarks/sft.py --device cuda

# The folders as the package that they install as. mypy cannot see through an editable install.
.links: Makefile
	mkdir -p $@/gpuflow
	for folder in $(FOLDERS); do ln -sfn ../../$$folder $@/gpuflow/$$folder; done
	touch $@

lint: install .links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.links $(BIN)/mypy -p gpuflow
	PYTHONPATH=.links $(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

constraints:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev --group bench pyproject.toml --output-file constraints.txt
