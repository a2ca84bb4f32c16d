PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEV_INSTALLED := .venv/.dev-installed
WITH_ONLY_LOOPBACK := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -

.PHONY: install demo test lint reference chaos fuzz test-gloo test-kubernetes test-agents test-vllm test-sglang bench bench-doors bench-lockstep bench-routing bench-tenants bench-scale bench-limits

install: $(INSTALLED)

demo: $(INSTALLED)
	@$(BIN)/lockstep demo $(ARGS)

# The tests start many Python processes, which should not each compile the sources again.
test: $(DEV_INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the tables of flags in docs/reference.md.
reference: $(INSTALLED)
	$(BIN)/python -m tests.support.reference

chaos: $(DEV_INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: $(DEV_INSTALLED)
	$(BIN)/pip install --quiet atheris
	for target in events token_ids link_records registrations request_heads connections; do \
	  $(BIN)/python -m tests.fuzz $$target $(or $(SECONDS_EACH),60) || exit; done

# This needs torch in .venv: see docs/testing.md.
test-gloo: $(DEV_INSTALLED)
	$(BIN)/pytest -o addopts= -v tests/gloo $(ARGS)

# KUBE_BIN names the directory with etcd, kube-apiserver and kubectl: see docs/deploy.md.
test-kubernetes: $(DEV_INSTALLED)
	KUBE_BIN="$(KUBE_BIN)" $(BIN)/pytest -o addopts= -v --timeout=300 tests/kubernetes $(ARGS)

# AGENTS_BIN names the directory with `claude` and `codex`. They get a network with only loopback.
test-agents: $(DEV_INSTALLED)
	AGENTS_BIN="$(AGENTS_BIN)" $(WITH_ONLY_LOOPBACK) \
	  $(BIN)/pytest -o addopts= -v --timeout=300 tests/agents $(ARGS)

# VLLM names the `vllm` executable: see docs/testing.md.
test-vllm: $(DEV_INSTALLED)
	VLLM="$(VLLM)" $(BIN)/pytest -o addopts= -v --timeout=1200 tests/vllm $(ARGS)

# SGLANG_PYTHON names the Python that has SGLang. It listens on every address, so it gets a network
# with only loopback.
test-sglang: $(DEV_INSTALLED)
	SGLANG_PYTHON="$(SGLANG_PYTHON)" $(WITH_ONLY_LOOPBACK) \
	  $(BIN)/pytest -o addopts= -v --timeout=1200 tests/sglang $(ARGS)

bench: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.relay $(ARGS)

bench-doors: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.doors $(ARGS)

bench-lockstep: $(INSTALLED)
	$(BIN)/python -m benchmarks.lockstep $(ARGS)

bench-routing: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.routing $(ARGS)

bench-tenants: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.tenants $(ARGS)

bench-scale: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-limits: $(DEV_INSTALLED)
	$(BIN)/python -m benchmarks.limits $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Lockstep needs Python 3.11 or later; try: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

$(INSTALLED): setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

$(DEV_INSTALLED): setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	@touch $@ $(INSTALLED)
