PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: test quick lint demo install browser gpu-kit

test: lint browser
	$(PYTEST)

# The core, the strategies and the endpoint backend, on toy models and mocks. It needs no server or download.
quick: install
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow" tests/core tests/strategies tests/tools tests/remote tests/released \
		tests/test_connect.py tests/test_layers.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy cannot follow setuptools' folder mapping, so it reads a tree of links.
	@rm -rf build/typing && mkdir -p build/typing/forkpoint
	@ln -s "$(CURDIR)"/sdk/[!_]* "$(CURDIR)"/sdk/__*.py "$(CURDIR)/backends" "$(CURDIR)/strategies" build/typing/forkpoint/
	$(BIN)/mypy

# The trace page is tested in Chromium. Without it, and without the right to install it, those tests are skipped.
browser:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || [ "$$(id -u)" != 0 ] \
		|| ! command -v apt-get || (apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)

demo: $(VENV)/.demo
	$(BIN)/python examples/tour.py

$(VENV)/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable ".[local]"
	@touch $@

# Wheels of all that the CUDA tests need but torch, for a machine without a network. See docs/local.md.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
gpu-kit:
	rm -rf gpu-kit
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir gpu-kit .
	$(PYTHON) -m pip download --quiet --dest gpu-kit --constraint constraints.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) $(foreach tag,2014 _2_28 _2_31,--platform manylinux$(tag)_$(GPU_ARCH)) \
		"$$(echo gpu-kit/forkpoint-*.whl)[templates]" hypothesis psutil pytest pytest-asyncio pytest-xdist
	$(PYTHON) -m pip download --quiet --dest gpu-kit --constraint constraints.txt --no-deps accelerate peft
	rm gpu-kit/forkpoint-*.whl

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[local,math,parquet,ray,serve,tinker,dev]"
	@touch $@
