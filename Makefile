PYTHON ?= python3
BIN := .venv/bin
# The tests mostly wait, so more of them run at once than there are cores.
JOBS ?= 4
PYTEST := $(BIN)/pytest -n $(JOBS) --dist worksteal

.PHONY: demo test fast lint format proto system-packages clean
.NOTPARALLEL:

demo: .venv/.product ## Run a GPU job on a throw-away Nomad
	@$(BIN)/nomad-gpu demo $(ARGS)

test: system-packages lint ## Run every check and test
	$(PYTEST)

fast: lint ## Run the checks and the tests that take no time
	$(BIN)/pytest tests/unit

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.tools
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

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
