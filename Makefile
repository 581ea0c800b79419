# Every target works from a fresh clone. All but gpu use an environment of their own under build/.

PYTHON ?= python3
# The PyTorch to test with, such as TORCH=torch. Without it those tests skip: it can be gigabytes.
TORCH ?=
# The Triton whose interpreter and compiler test the fused kernels, where PyTorch brings none.
TRITON ?=
# The instruction sets to compile for. By default, all that apply.
SETS ?=
# More arguments for pytest.
ARGS ?=
# The benchmark's sections, and the folder that holds its data sets.
SECTIONS ?= all
DATA ?=

VENV := build/venv
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
PY := $(VENV)/bin/python
INSTALL := $(PY) -m pip install --quiet
COMPILE := $(INSTALL) --no-build-isolation
PYTEST := OPENBLAS_NUM_THREADS=1 $(PY) -m pytest -q
EXTRAS := dask,onnx,plots,tables
# Folders are listed too, so that a deleted file counts as a change.
SOURCES := CMakeLists.txt $(shell find native src -name __pycache__ -prune -o -print)
NATIVE_TESTS := $(addprefix tests/,calibration kernels tiles model formulations/test_optimum.py \
	backends/test_kernel_cache.py estimators/test_input.py estimators/test_linear.py \
	estimators/test_tuning.py::test_joint_folds_match_cold_fits formats/test_packing.py \
	runtime/test_running.py solvers/test_native_twins.py solvers/linear/test_batched.py \
	$(patsubst %,solvers/smo/test_%.py,batched class_cache hostile_data ill_conditioned) \
	tables/test_libsvm_data.py)
# Tests that take about a minute and need no cluster, device or ONNX runtime, and their packages.
QUICK_TESTS := $(addprefix tests/,io tiles formulations/test_optimum.py cli/test_fit.py \
	$(patsubst %,estimators/test_%.py,automatic callable_input input linear) \
	formats/test_packing.py formats/test_saving.py tables/test_encoding.py tables/test_frames.py \
	compatibility/test_like_sklearn.py runtime/test_checkpoint_protocol.py)
QUICK_PACKAGES := numpy scipy scikit-learn pandas pyarrow matplotlib clarabel pytest pytest-xdist \
	onnx openpyxl defusedxml xlsxwriter
# `newest` builds one instruction set of the three: that which most machines run.
ONE_SET := $(shell grep -qs avx2 /proc/cpuinfo && echo avx2 || echo baseline)
need_data = $(if $(DATA),,$(error Name the folder of data sets: make $@ DATA=FOLDER))

.PHONY: help demo test lint docs reference benchmark gpu-data gpu dist installs oldest newest stress \
	sanitize arm cross clean
.DELETE_ON_ERROR:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{ printf "make %-10s %s\n", $$1, $$2 }'

demo: $(VENV)/product ## Train beside scikit-learn
	$(PY) examples/demo.py

test: $(VENV)/product $(VENV)/extras ## Run the tests
	$(if $(TORCH),$(INSTALL) '$(TORCH)')
	$(if $(TRITON),$(INSTALL) '$(TRITON)')
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/group-lint $(VENV)/extras ## Check style, types and layers
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	PYTHONPATH=src $(VENV)/bin/lint-imports
	$(VENV)/bin/clang-format --dry-run --Werror $(filter %.cpp %.hpp,$(SOURCES))

docs: $(VENV)/group-docs ## Build the manual into site/
	$(VENV)/bin/zensical build --clean --strict

reference: $(VENV)/product $(VENV)/extras ## Rewrite docs/reference.md from the docstrings
	$(PY) -m tests.reference_page

benchmark: $(VENV)/product $(VENV)/extras $(VENV)/group-benchmark ## Measure, with DATA=FOLDER
	$(need_data)
	$(PY) -m benchmarks $(SECTIONS) --data '$(DATA)' --write

gpu-data: $(VENV)/extras ## Copy the part of DATA=FOLDER that gpu needs into build/gpu-data
	$(need_data)
	$(PY) -m benchmarks.gpu_data '$(DATA)' build/gpu-data

gpu: ## Build offline with PYTHON's own packages, then measure and test on a GPU
	@PATH='$(OWN_PATH)' PYTHON='$(PYTHON)' bash benchmarks/gpu.sh '$(or $(DATA),build/gpu-data)' $(ARGS)

# This wheel needs a C library as new as this machine's. cibuildwheel builds those to publish.
dist: $(VENV)/group-release ## Build the sdist, and from it the wheel, into dist/
	rm -rf dist
	$(PY) -m build

installs: dist ## Try the wheel, the sdist and the last commit, each in a fresh environment
	bash tests/packaging/install.sh $(PY) dist/*.whl dist/*.tar.gz 'git+file://$(CURDIR)'

oldest: $(VENV)/group-release ## Test with the oldest declared dependencies (needs Python 3.11)
	$(VENV)/bin/uv pip compile --quiet --no-deps --resolution lowest-direct \
		--extra $(EXTRAS) pyproject.toml > build/oldest.txt
	$(MAKE) test VENV=build/oldest INSTALL='build/oldest/bin/python -m pip install -q -c build/oldest.txt'

newest: ## Run the quick tests on the newest Python, NumPy and scikit-learn (needs micromamba)
	rm -rf build/newest
	bash tests/packaging/newest_python.sh '$(CURDIR)/build/newest-python' $(QUICK_PACKAGES)
	$(MAKE) build/newest/product VENV=build/newest PYTHON=build/newest-python/bin/python \
		SETS=$(ONE_SET)
	build/newest/bin/python -m pip install --quiet $(QUICK_PACKAGES)
	$(MAKE) quick VENV=build/newest

quick:
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(QUICK_TESTS) $(ARGS)

stress: $(VENV)/product $(VENV)/extras ## Threads, leaks, a memory cap, a full disk, hostile problems
	$(PYTEST) tests/stress/abuse.py $(ARGS)
	OPENBLAS_NUM_THREADS=1 $(PY) -m tests.stress.random_problems
	OPENBLAS_NUM_THREADS=1 $(PY) -m tests.stress.false_certificates
	OPENBLAS_NUM_THREADS=1 $(PY) -m tests.stress.false_bounds
	OPENBLAS_NUM_THREADS=1 $(PY) -m tests.stress.false_linear_certificates

sanitize: sanitize-address sanitize-thread ## Test under the sanitizers (needs Linux and GCC)

sanitize-%: $(VENV)/product $(VENV)/extras
	bash tests/stress/sanitize.sh $* $(NATIVE_TESTS) $(ARGS)

arm: $(VENV)/group-build ## Test for Arm (needs Debian 12, qemu-user-static and g++-aarch64-linux-gnu)
	bash tests/stress/arm.sh $(NATIVE_TESTS) $(ARGS)

cross: $(VENV)/group-build $(VENV)/group-cross ## Compile for Windows and both Macs (needs micromamba)
	bash tests/stress/cross.sh $(ARGS)

clean: ## Remove all that these targets made
	rm -rf build dist site .cache

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/group-%: pyproject.toml $(VENV)/ready
	$(INSTALL) --group $*
	touch $@

$(VENV)/product: $(VENV)/group-build $(SOURCES)
	@echo 'Compiling. The first time takes a few minutes.'
	$(COMPILE) $(if $(SETS),-Ccmake.define.MAXMARGIN_SETS='$(SETS)') .
	touch $@

$(VENV)/extras: $(VENV)/group-test | $(VENV)/product
	$(INSTALL) 'maxmargin[$(EXTRAS)]'
	touch $@
