# Each target first installs what it needs into .venv.
# Pass arguments with ARGS:                     make train ARGS="loader=gpu_decode"
# Use another environment, and install nothing: make lint VENV=../other/.venv
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ifeq ($(VENV),.venv)
PLAIN := .venv/.installed
DEV := .venv/.installed-dev
else
# That environment may have another copy of Feedline installed.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
endif
QUICK := plan loaders training layout docs

.PHONY: train bench cookbook test test-quick test-gpu test-kills test-cookbook test-doctor test-fuzz lint

train: $(PLAIN)
	$(BIN)/python train.py $(ARGS)

bench: $(PLAIN)
	$(BIN)/python bench.py $(ARGS)

cookbook: $(PLAIN)
	for script in cookbook/[0-9]*.py; do $(BIN)/python $$script $(ARGS) || exit; done

# Three workers keep two cores busy, since many tests wait for other processes.
test: $(DEV)
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

test-quick: $(DEV)
	$(BIN)/python -m pytest -n 2 -m "not slow" $(QUICK:%=tests/test_%.py) $(ARGS)

test-gpu: $(DEV)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu --dist worksteal $(ARGS)

test-kills: $(DEV)
	KILLS=50 $(BIN)/python -m pytest -s tests/test_resume.py -k sigkills

test-cookbook: $(DEV)
	COOKBOOK=1 $(BIN)/python -m pytest -n 2 tests/test_cookbook.py $(ARGS)

test-doctor: $(DEV)
	QUIET=1 $(BIN)/python -m pytest tests/test_doctor.py $(ARGS)

test-fuzz: $(DEV)
	FUZZ=20000 ODD_VALUES=all $(BIN)/python -m pytest -n 2 tests/test_fuzz.py tests/test_settings.py

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The pip that comes with Python 3.11 is slow to resolve, so it is upgraded. pip compiles bytecode on
# one core, the libraries' own tests included, so compileall does that instead. It fails on a few
# files that are written for another Python, and never imported.
define install
$(PYTHON) -m venv .venv
$(BIN)/python -m pip install --upgrade pip
$(BIN)/python -m pip install --no-compile -e $(1)
$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/testing/_internal/|/transformers/models/|/mlflow/' .venv/lib 2>/dev/null || true
endef

.venv/.installed: pyproject.toml
	$(call install,.)
	touch $@

.venv/.installed-dev: pyproject.toml
	$(call install,'.[dev]')
	touch $@ .venv/.installed
