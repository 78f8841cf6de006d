PYTHON ?= python3
TORCH ?= torch
CPU_TORCH ?= torch==2.13.0
VENV ?= .venv
DEVICE ?= cpu
TORCHES ?= 2.11 2.12 2.13 2.14 2.15 2.16

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --device $(DEVICE) --numprocesses 2 --dist worksteal
SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
CPP_FILES := $(SOURCES) $(wildcard tests/*/*.cpp bench/*.cpp)

.PHONY: demo test test-slow docs test-isa test-sanitize test-races test-aarch64 test-macos test-windows test-simulated test-without-torch test-newest test-oldest test-integration lint format torches wheel bench scoreboard programs figures clean

demo: $(VENV)/built
	$(BIN)/python examples/attention.py

test: $(VENV)/built
	@echo "These tests take about four minutes on two cores."
	$(PYTEST) -m 'not slow and not integration'

test-slow: $(VENV)/built
	$(PYTEST) -m 'slow and not integration'

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '$(TORCH)' 'setuptools>=77' ninja numpy pybind11
	touch $@

$(VENV)/built: $(VENV)/created pyproject.toml setup.py $(SOURCES)
	@echo "Building fasteinsum. The first time, this takes a few minutes."
	$(INSTALL) --no-build-isolation --editable '.[test]'
	touch $@

$(VENV)/with-%: $(VENV)/built
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@

# The narrower instruction sets; `make test` covers the widest that this processor has. Compiled graphs are left out,
# because Inductor would reuse code that it has cached for the widest.
ALSO_ON_KERNELS := tests/core/test_accumulation.py tests/core/test_semirings.py tests/arrays/test_arrays.py
test-isa: $(VENV)/built
	FASTEINSUM_KERNELS=all $(INSTALL) --no-build-isolation --editable .
	for isa in default $$(grep -qs avx512vl /proc/cpuinfo && echo avx2); do \
	  ATEN_CPU_CAPABILITY=$$isa $(PYTEST) -q -k 'not aten and not compile' tests/engine $(ALSO_ON_KERNELS) || exit; \
	done

# The package as someone gets it who has only NumPy.
WITHOUT_TORCH := -m 'not slow' $(addprefix tests/arrays/,test_without_torch.py test_same_as_numpy.py test_products.py test_signs_on_arrays.py)
test-without-torch:
	$(PYTHON) -m venv build/without-torch
	FASTEINSUM_TORCHES=none build/without-torch/bin/python -m pip install --quiet . pytest
	build/without-torch/bin/python -m pytest -q $(WITHOUT_TORCH)

# The same on the newest Python, which alone may get the newest NumPy. Any Python will do as NEWEST_PYTHON.
NEWEST_PYTHON ?= build/newest-python/bin/python
build/newest-python/bin/python:
	micromamba create --yes --quiet --prefix $(abspath build/newest-python) --channel conda-forge python

test-newest: $(filter build/%,$(NEWEST_PYTHON))
	$(NEWEST_PYTHON) -m venv build/newest
	FASTEINSUM_TORCHES=none FASTEINSUM_KERNELS= build/newest/bin/python -m pip install --quiet --upgrade . numpy pytest scipy
	build/newest/bin/python -m pytest -q $(WITHOUT_TORCH) tests/sparse/test_sparse_arrays.py

test-integration: $(VENV)/with-integration
	$(BIN)/python -m pytest -m integration

# The kernels and their planning need no torch, so they also build alone.
KERNEL_SOURCES := $(shell find csrc/core csrc/platform csrc/cpu tests/kernels -name '*.cpp')
KERNEL_HEADERS := $(shell find csrc/core csrc/platform csrc/cpu -name '*.h')
KERNEL_FLAGS := -std=c++20 -iquote csrc -pthread -fwrapv -fno-strict-aliasing -Wall -Wextra -Werror -Wno-psabi
# Optimising the instrumented, unrolled loops would take over twenty minutes.
SANITIZE := -O0 '-DFE_SETS=FE_USUAL|FE_WIDE' -fsanitize=address,undefined -fno-sanitize-recover=all
RACES := -O1 -g -DFE_SETS=FE_PORTABLE -fsanitize=thread
CROSS_CXX ?= aarch64-linux-gnu-g++

build/sanitize/%.o: %.cpp $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) $(SANITIZE) -c $< -o $@

build/races/%.o: %.cpp $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) $(RACES) -c $< -o $@

build/aarch64/%.o: %.cpp $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(CROSS_CXX) $(KERNEL_FLAGS) -O2 -c $< -o $@

test-sanitize: $(KERNEL_SOURCES:%.cpp=build/sanitize/%.o)
	$(CXX) $(KERNEL_FLAGS) $(SANITIZE) $^ -o build/sanitize/check
	build/sanitize/check

test-races: $(KERNEL_SOURCES:%.cpp=build/races/%.o)
	$(CXX) $(KERNEL_FLAGS) $(RACES) $^ -o build/races/check
	setarch -R build/races/check 400

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(KERNEL_SOURCES:%.cpp=build/aarch64/%.o)
	$(CROSS_CXX) $(KERNEL_FLAGS) -static $^ -o build/aarch64/check
	qemu-aarch64 build/aarch64/check

ON_DEVICES := tests/devices tests/core/test_options.py tests/core/test_semirings.py tests/engine/test_random.py tests/tensors/test_lowering.py tests/sparse/test_sparse_tensors.py tests/sparse/test_one_hot.py

# The device tests on a simulated GPU of each kind. CPU_TORCH has to install a torch that is built for none.
build/simulated/created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(CPU_TORCH) 'setuptools>=77' ninja numpy pybind11 pytest pytest-xdist
	touch $@

test-simulated: PATH := $(abspath build/simulated/bin):$(PATH)
test-simulated: build/simulated/created
	python -m pip install --quiet --no-build-isolation --editable .
	for device in cuda mps xpu; do \
	  python -m pytest -q --numprocesses 2 --simulate --device $$device -m on_device $(ON_DEVICES) || exit; \
	done

build/macos/torch:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --only-binary :all: --python-version 3.12 --platform macosx_14_0_arm64 --target $(@D) '$(TORCH)' numpy

test-macos: $(VENV)/with-cross build/macos/torch
	$(BIN)/python tests/platforms/cross_compile.py macos build/macos/torch

# Needs Wine, and in WINDOWS_PYTHON a Python for Windows with pytest and our requirements.
WINDOWS_CXX := $(BIN)/python -m ziglang c++ -target x86_64-windows-gnu -g0 -O1 -Wno-nullability-completeness

build/windows/check/%.o: %.cpp $(KERNEL_HEADERS) | $(VENV)/with-cross
	@mkdir -p $(@D)
	$(WINDOWS_CXX) $(KERNEL_FLAGS) -c $< -o $@

test-windows: $(KERNEL_SOURCES:%.cpp=build/windows/check/%.o)
	$(WINDOWS_CXX) $^ -o build/windows/check.exe
	wine build/windows/check.exe
	$(BIN)/python tests/platforms/cross_compile.py windows $(WINDOWS_PYTHON)
	PYTHONPATH=build/windows WINEDLLOVERRIDES=ucrtbase=n,b wine $(WINDOWS_PYTHON)/python.exe -m pytest -q $(WITHOUT_TORCH)

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/with-lint
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build --strict --site-dir build/site

# Only their headers and the names of three libraries are used, so any Python's copy will do, and the rest of it is
# removed. Not every release has one for the Python that builds.
torches: $(TORCHES:%=build/torches/%/torch)

build/torches/%/torch:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --only-binary :all: --python-version 3.12 --target $(@D) 'torch==$*.*'
	find $(@D) -type f ! -path '*/torch/include/*' ! -path '*/torch/version.py' ! -name 'libc10.*' ! -name 'libtorch_cpu.*' ! -name 'libtorch_python.*' -delete

test-oldest: $(VENV)/built build/torches/$(firstword $(TORCHES))/torch
	$(BIN)/python tests/platforms/cross_compile.py torch $(lastword $^)

build/tools/created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet auditwheel patchelf
	touch $@

wheel: PATH := $(abspath build/tools/bin):$(PATH)
wheel: torches build/tools/created
	rm -rf dist build/wheel build/lib.*
	FASTEINSUM_TORCHES=build/torches python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir dist build/wheel/*.whl

bench: $(VENV)/built
	$(BIN)/python -m pytest bench --ignore bench/checks --device $(DEVICE) $(BENCH)

scoreboard: $(VENV)/built
	$(BIN)/python bench/scoreboard.py seeds tiny tccg models reported dtypes weak --device $(DEVICE)

programs: $(VENV)/with-programs
	$(BIN)/python bench/programs.py

figures: $(VENV)/with-programs $(VENV)/with-peers $(VENV)/with-runtimes
	FASTEINSUM_KERNELS=all $(INSTALL) --no-build-isolation --editable .
	$(BIN)/python bench/figures.py --processor '$(or $(PROCESSOR),$(error Name the processor, as in PROCESSOR="AMD Zen 5"))' $(TABLES)

clean:
	rm -rf build $(VENV) python/*.egg-info python/fasteinsum/_extension/*.so python/fasteinsum/_extension/torch_* dist
