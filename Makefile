# Each target sets up .venv first. Pass arguments with ARGS: make train ARGS="loader=gpu_decode"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
QUICK := plan loaders training layout docs

.PHONY: train bench cookbook test test-quick test-gpu test-kills test-cookbook test-doctor test-fuzz lint

train: $(READY)
	$(BIN)/python train.py $(ARGS)

bench: $(READY)
	$(BIN)/python bench.py $(ARGS)

cookbook: $(READY)
	for script in cookbook/[0-9]*.py; do $(BIN)/python $$script $(ARGS) || exit; done

test: $(READY)
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-quick: $(READY)
	$(BIN)/python -m pytest -n 2 -m "not slow" $(QUICK:%=tests/test_%.py) $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-kills: $(READY)
	KILLS=50 $(BIN)/python -m pytest -s tests/test_resume.py -k sigkills

test-cookbook: $(READY)
	COOKBOOK=1 $(BIN)/python -m pytest -n 2 tests/test_cookbook.py $(ARGS)

test-doctor: $(READY)
	QUIET=1 $(BIN)/python -m pytest tests/test_doctor.py $(ARGS)

test-fuzz: $(READY)
	FUZZ=20000 ODD_VALUES=all $(BIN)/python -m pytest -n 2 tests/test_fuzz.py tests/test_settings.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy_cache/feedline
	ln -sf ../../data ../../models .mypy_cache/feedline/
	$(BIN)/mypy

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
