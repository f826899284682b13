PYTHON ?= python3
BIN := .venv/bin
# Many tests only wait, so more of them run at once than there are cores.
JOBS ?= 10
# tests/support/ordering.py puts the longest first, and keeps the guest's on one worker.
PYTEST := $(BIN)/pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder --durations=30

# The tests start the product thousands of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-nix nix-eval fast bench soak lint format dashboard docs proto clean
.PHONY: system-packages check-packages downloads

demo: .venv/.product ## Run a GPU job on a throw-away Nomad
	@$(BIN)/nomad-gpu demo $(ARGS)

test: check-packages lint ## Run every check, and every test but the extended ones
	$(PYTEST) -m "not extended"

test-all: check-packages lint ## Run the extended tests too
	$(PYTEST)

test-nix: check-packages .venv/.tools ## Check the Nix files, and run every set-up in the Debian guest
	$(PYTEST) tests/vm tests/nix

nix-eval: ## Evaluate the whole flake against the nixpkgs tree that NIXPKGS names
	@ci/nix-eval

fast: lint ## Run the checks and the tests that need no Nomad
	$(BIN)/pytest -n auto --dist worksteal tests/unit

# With AGAINST=COMMIT, it only compares CPU, memory and Reserve with those of that commit.
bench: .venv/.tools ## Measure all that docs/performance.md has. The guard's part takes root
ifdef AGAINST
	$(BIN)/python -m ci.bench.compare $(AGAINST) $(ARGS)
else
	$(BIN)/python -m ci.bench.plugin $(ARGS)
	$(BIN)/python -m ci.bench.reactions
	$(BIN)/python -m ci.bench.holders
	$(BIN)/python -m ci.bench.placement
	$(BIN)/python -m ci.bench.memory
	$(BIN)/python -m ci.bench.pool
	$(BIN)/python -m ci.bench.run
	$(BIN)/python -m ci.bench.cluster
	@if [ "$$(id -u)" = 0 ]; then $(BIN)/python -m ci.bench.guard; fi
endif

soak: .venv/.tools ## Half an hour of jobs, faults, changes and kills under a real agent
	$(BIN)/pytest --capture=no tests/soak/soak.py tests/soak/pool.py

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

docs: .venv/.tools ## Write the manual's generated tables again
	$(BIN)/python -m ci.manual

proto: ## Regenerate code after changing a .proto file
	PYTHON=$(PYTHON) ci/generate-protos

system-packages: ## Install the Debian packages that the tests need. No service is started or enabled
	@ci/install-system-packages

check-packages:
	@ci/install-system-packages $(if $(filter true,$(CI)),,--check)

downloads: .venv/.tools ## Fetch the Nomad versions that the tests would fetch on first use
	@$(BIN)/python -m ci.downloads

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
