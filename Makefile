PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

GPU := $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
# Without a GPU, torch is held at a release that the CPU path is tested on.
TORCH := $(if $(GPU),torch,torch==2.13.0)
# The tests use only these packages' layers. Their dependencies would hold transformers back, and bring much else.
HEAD_ORACLES := dflash==0.1.0 speculators==0.9.0
# Some tests take a whole card, so only those on a CPU run two at a time, with one thread each.
PYTEST := $(if $(GPU),$(BIN)/pytest,OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile)

.PHONY: setup serve test test-all gpu-check sanitize lint

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Relight needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps $(HEAD_ORACLES)
	@touch $@

serve: setup
	exec $(BIN)/relight serve $(MODEL) $(ARGS)

test: setup
	$(PYTEST) $(ARGS)

test-all: setup
	$(PYTEST) -m '' $(ARGS)

# The GPU tests that matter most: the kernels, batch invariance, and a recovery from a real CUDA fault.
gpu-check: setup
	@test -n "$(GPU)" || { echo "gpu-check needs a GPU, and nvidia-smi lists none"; exit 1; }
	$(BIN)/pytest -m gpu --numprocesses auto --maxprocesses 8 tests/ops $(ARGS)
	$(BIN)/pytest tests/front/test_invariance_gpu.py tests/front/test_recovery_gpu.py \
		-k 'not test_recovery_gpu or (streams_move_again and assert and short and llama)' $(ARGS)

# Without torch's cache of memory, each tensor is an allocation of its own, whose bounds the sanitizer knows. That rules
# out graphs, and makes the tests that mostly run PyTorch's own operations too slow.
sanitize: setup
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --target-processes application-only --error-exitcode 1 \
		$(BIN)/pytest $(addprefix tests/ops/test_,kernels.py attention.py shared_prefixes.py gemm.py quantized.py) \
		$(addprefix tests/ops/test_,delta_rule.py lora.py encoder_attention.py) \
		$(addprefix tests/ops/test_invariance.py::TestOnHopper::test_,experts uneven_layers_with_scales_by_block) \
		-k 'not (any_number or graph or reference_follows or long_prefill or large_model or widest)'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
