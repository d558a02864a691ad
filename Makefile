PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Tiny models gain nothing from threads, and threads that wait for a busy core are very slow.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2

.PHONY: install demo any-to-any test lint check-install

install: $(INSTALLED)

# torch goes first, so that no other package chooses its build.
$(INSTALLED): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,datasets,diffusers,examples,heic,parquet,qlora,s3,wandb]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py

any-to-any: $(INSTALLED)
	$(if $(SPOKEN),,$(error give a folder of Free Spoken Digit recordings, as in: make any-to-any SPOKEN=recordings))
	$(BIN)/python examples/any_to_any/run.py "$(SPOKEN)"

test: $(INSTALLED)
	$(PYTEST) --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(INSTALLED)
	$(PYTEST) -m install
