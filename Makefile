PYTHON ?= python3
BIN := .venv/bin
# The tests mostly wait, so more of them run at once than there are cores.
JOBS ?= 8
PYTEST := $(BIN)/pytest -n $(JOBS) --dist worksteal
# These keep every core busy, which would upset the tests that measure time, so they run afterwards.
# A file or class stays with one worker, which boots one guest for it.
PYTEST_NIX := $(BIN)/pytest -n 3 --dist loadscope --no-loadscope-reorder tests/vm tests/nix

# The tests start the product thousands of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-nix nix-eval fast bench soak lint format dashboard proto system-packages clean
.NOTPARALLEL:

demo: .venv/.product ## Run a GPU job on a throw-away Nomad
	@$(BIN)/nomad-gpu demo $(ARGS)

test: system-packages lint ## Run every check and test
	$(BIN)/pytest -n 2 -m timed
	$(PYTEST) -m "not timed" --ignore tests/nix --ignore tests/vm
	$(PYTEST_NIX)

test-nix: system-packages .venv/.tools ## Run the checks of the Nix files, and the Debian guest
	$(PYTEST_NIX)

nix-eval: ## Evaluate the whole flake against the nixpkgs tree that NIXPKGS names
	@ci/nix-eval

fast: lint ## Run the checks and the tests that take no time
	$(BIN)/pytest tests/unit

bench: .venv/.tools ## Measure all that docs/performance.md has. The guard's part takes root
	$(BIN)/python -m ci.bench.plugin $(ARGS)
	$(BIN)/python -m ci.bench.holders
	$(BIN)/python -m ci.bench.placement
	$(BIN)/python -m ci.bench.memory
	$(BIN)/python -m ci.bench.cluster
	@if [ "$$(id -u)" = 0 ]; then $(BIN)/python -m ci.bench.guard; fi

soak: .venv/.tools ## Fifteen minutes of jobs, faults, changes and kills under a real agent
	$(BIN)/pytest --capture=no tests/soak/soak.py

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.tools
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

dashboard: .venv/.tools ## Write examples/dashboard.json again
	$(BIN)/python -m ci.dashboard > examples/dashboard.json

proto: ## Regenerate code after changing a .proto file
	PYTHON=$(PYTHON) ci/generate-protos

system-packages:
	@ci/install-system-packages

clean:
	rm -rf .venv build dist

.venv/.product: pyproject.toml ci/requirements.txt
	@PYTHON=$(PYTHON) ci/make-venv .venv
	@echo "==> Installing nomad-gpu into .venv"
	@$(BIN)/pip install --quiet --constraint ci/requirements.txt --editable .
	@touch $@

.venv/.tools: .venv/.product
	@echo "==> Installing the development tools"
	@$(BIN)/pip install --quiet --requirement ci/requirements.txt
	@touch $@
