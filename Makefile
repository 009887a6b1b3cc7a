PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: install demo docs test test-full lint benchmark benchmark-quick gpu

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m sarmtl.train experiment=demo

docs: $(READY)
	$(BIN)/python docs/reference.py

test: $(READY)
	$(PYTEST)

# Runs the slow tests, the packaging tests and, if SARMTL_TEST_DATA is set, the real-data tests.
test-full: $(READY)
	$(PYTEST) -m slow
	$(BIN)/python -m pytest -m 'packaging$(if $(SARMTL_TEST_DATA), or real)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/convolutions.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/graph.py
	$(if $(MSTAR_ROOT),$(BIN)/python benchmarks/commands.py)

benchmark-quick: $(READY)
	$(BIN)/python benchmarks/speed.py

gpu: $(READY)
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "No CUDA device was found."'
	$(BIN)/python -m pytest $(addprefix tests/training/,test_gpu.py test_precision.py test_cluster.py)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/sweep.py
