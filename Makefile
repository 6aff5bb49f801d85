PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install install-vllm install-kubernetes demo test test-slow test-engines test-plugin test-releases bench lint clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "warmturn needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[worker,kubernetes,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/warmturn benchmark-live

# With these, `make test` also runs the tests of the chart and of discovery.
KUBERNETES ?= $(HOME)/.cache/warmturn-kubernetes
export WARMTURN_KUBERNETES_TOOLS ?= $(KUBERNETES)/bin

install-kubernetes:
	scripts/install-kubernetes $(KUBERNETES)

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/engines -m "not slow"

# The manual's commands, installs outside the checkout, and other tests that take long.
test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/engines -m slow

# Needs WARMTURN_VLLM and WARMTURN_SGLANG_PYTHON: see tests/support/engines.py.
test-engines: $(INSTALLED)
	$(BIN)/pytest -v tests/engines

VLLM ?= 0.36.0
SGLANG ?= 1.0.1
ENGINES ?= $(HOME)/.cache/warmturn-engines
VLLM_PREFIX = $(ENGINES)/vllm-$(VLLM)
SGLANG_PREFIX = $(ENGINES)/sglang-$(SGLANG)
WITH_VLLM = HF_HOME=$(VLLM_PREFIX)/models WARMTURN_VLLM=$(VLLM_PREFIX)/bin/vllm WARMTURN_VLLM_PYTHON=$(VLLM_PREFIX)/vllm/bin/python

install-vllm:
	CPU_ENGINES_PREFIX=$(VLLM_PREFIX) scripts/engines/install vllm $(VLLM)

# The contract, a hand-off and a move.
test-plugin: $(INSTALLED) install-vllm
	$(WITH_VLLM) scripts/engines/isolated $(BIN)/pytest -v tests/engines/test_contract.py tests/engines/test_plugin.py \
	-k "contract or test_a_hand_off_and_then or test_the_router_moves"

test-releases: $(INSTALLED) install-vllm
	CPU_ENGINES_PREFIX=$(SGLANG_PREFIX) scripts/engines/install sglang $(SGLANG)
	$(WITH_VLLM) WARMTURN_SGLANG_PYTHON=$(SGLANG_PREFIX)/bin/sglang-python scripts/engines/isolated $(MAKE) test-engines

# Run it on an idle machine. WARMTURN_TRACES has the folders claude-code, claude-code-all and mooncake. The peers are commands:
# WARMTURN_VLLM and WARMTURN_AIPERF, and in WARMTURN_ROUTERS sglang-router, vllm-router and smg. Any may be left out.
BENCH := $(BIN)/python benchmarks
AGENTS = $(WARMTURN_TRACES)/claude-code-all
MOONCAKE = $(WARMTURN_TRACES)/mooncake/conversation_trace.jsonl

bench: $(INSTALLED)
	$(BENCH)/demo_runs.py
	$(BENCH)/published_timings.py
	$(BENCH)/router_cost.py $(WARMTURN_ROUTERS) --aiohttp-client
	$(BENCH)/router_scale.py
	$(BENCH)/replicas.py
	$(BENCH)/transfer_speed.py cpu
ifneq ($(wildcard $(WARMTURN_KUBERNETES_TOOLS)/helm),)
	$(BENCH)/kubernetes_following.py
endif
ifdef WARMTURN_VLLM
	$(BENCH)/worker_cpu.py $(WARMTURN_VLLM)
endif
ifdef WARMTURN_MEASURED
	$(BENCH)/serving_accuracy.py $(WARMTURN_MEASURED)
endif
ifdef WARMTURN_TRACES
	$(BENCH)/profile_speed.py $(AGENTS) $(MOONCAKE)
	$(BENCH)/replay_cost.py $(MOONCAKE) $(WARMTURN_AIPERF)
	$(BENCH)/simulator_speed.py $(MOONCAKE) $(AGENTS)
	$(BENCH)/policy_tuning.py $(AGENTS)
	$(BENCH)/policy_study.py $(AGENTS) $(MOONCAKE)
	$(BENCH)/disk_tier.py $(AGENTS)
	$(BENCH)/overload.py $(AGENTS)
	$(BENCH)/teams.py $(AGENTS)
	$(BENCH)/rollout.py $(AGENTS) $(firstword $(WARMTURN_ROUTERS))
	$(BENCH)/live_routers.py $(AGENTS) $(WARMTURN_ROUTERS)
ifdef WARMTURN_VLLM
	$(BENCH)/simulator_accuracy.py cpu $(WARMTURN_TRACES)/claude-code --engine-command $(WARMTURN_VLLM)
endif
endif
	$(BENCH)/soak.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .*_cache .hypothesis
