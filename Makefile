BIN := .venv/bin
INSTALLED := .venv/.installed
EMULATION := mininet openvswitch-switch iproute2 iputils-ping ethtool net-tools util-linux

.PHONY: run test lint docs wheel-check install test-tools

# Train the demo into runs/demo. Where the machine cannot emulate, the demo says why and simulates.
run: install
	$(BIN)/hybridflow run demo

# The emulation's tests have the machine to themselves.
test: lint test-tools
ifdef PYTEST_ARGS
	$(BIN)/python -m pytest $(PYTEST_ARGS)
else
	$(BIN)/python -m pytest -n 2 -m "not emulation"
	$(BIN)/python -m pytest -m emulation
endif

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Write the tables of docs/reference/config.md from the config models.
docs: $(INSTALLED)
	$(BIN)/python -m tests.support.config_reference

wheel-check: $(INSTALLED)
	packaging/check-wheel

install: $(INSTALLED)
	-packaging/apt-install $(EMULATION)

# Ubuntu has Chromium only as a snap, which cannot open the tests' files; there Playwright's serves.
test-tools: $(INSTALLED)
	packaging/apt-install $(EMULATION) iperf3 nftables
	! grep -qis ubuntu /etc/os-release && packaging/apt-install chromium || \
	    $(BIN)/playwright install --with-deps chromium

$(INSTALLED): requirements.txt pyproject.toml packaging/make-venv $(wildcard packaging/ryu/*.*)
	packaging/make-venv
	touch $@
