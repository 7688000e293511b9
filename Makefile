# Each target makes the environment that it needs.
PYTHON ?= python3
# tpu or cuda, where this machine has one.
ACCELERATOR ?= $(if $(wildcard /dev/accel[0-9]* /dev/vfio/[0-9]*),tpu,$(if $(wildcard /dev/nvidia[0-9]*),cuda))
# Bytecode is made on first use: compiling all of it would double the time that installing takes.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST = -m pytest --numprocesses 2 --dist loadfile --quiet

.PHONY: run test test-reference test-extras lint benchmark benchmark-trl constraints

run: .venv/ready
	.venv/bin/python -m kithara_lite.train --config quickstart.yaml

test: .venv-test/ready
	.venv-test/bin/python $(PYTEST) --ignore tests/reference --ignore tests/extras

test-reference: .venv-reference/ready
	.venv-reference/bin/python $(PYTEST) tests/reference

test-extras: .venv-extras/ready
	.venv-extras/bin/python $(PYTEST) tests/extras

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

benchmark: .venv/ready
	.venv/bin/python benchmarks/throughput.py $(ARGS)

benchmark-trl: .venv-reference/ready
	.venv-reference/bin/python benchmarks/beside_trl.py $(ARGS)

constraints:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml tests/reference/requirements.txt --no-emit-package torch --output-file constraints.txt

.venv/ready: pyproject.toml constraints.txt
	@echo "Installing into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable '.$(if $(ACCELERATOR),[$(ACCELERATOR)])'
	touch $@

# The others lie over .venv and hold only what they add, so that neither torch nor libtpu is ever in a plain run.
SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
ADDS_test = --editable '.[test,tpu-compiler]'
ADDS_reference = --editable '.[test]' --requirement tests/reference/requirements.txt
ADDS_extras = --editable '.[test,datasets,gcs,keras-hub,ray,wandb]' gcp-storage-emulator

.venv-%/ready: .venv/ready tests/reference/requirements.txt
	$(PYTHON) -m venv .venv-$*
	.venv/bin/python $(SITE_PACKAGES) > "$$(.venv-$*/bin/python $(SITE_PACKAGES))/base.pth"
	.venv-$*/bin/python $(INSTALL) $(ADDS_$*)
	touch $@
