PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PARTS := agent analysis cli core lab schedulers tracer

.PHONY: demo test test-vm test-llama test-phoenix bench soak lint bytecode links proto

demo: $(READY)
	$(BIN)/stallscope demo

test: bytecode
	$(BIN)/pytest

test-vm: bytecode
	$(BIN)/pytest -m vm tests/vm

test-llama: $(READY)
	$(BIN)/pytest -m llama -s tests/llama

test-phoenix: $(READY)
	$(BIN)/pytest -m phoenix tests/otel

# For a quiet machine. docs/benchmarks.md lists the longer ones.
bench: export PYTHONPATH := tests
bench: bytecode
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.predictor.calls
	$(BIN)/python -m benchmarks.gateway.overhead
	for name in tracer_operations tracer_run agent_cost peers advice otlp_export analysis_scale watch_latency; do \
		echo "== $$name" && $(BIN)/python benchmarks/$$name.py || exit; \
	done

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

lint: $(READY) links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p stallscope.,$(PARTS))

# As pip does for an install. Where PYTHONDONTWRITEBYTECODE is set, every process would compile the source anew.
bytecode: $(READY)
	@$(BIN)/python -m compileall -q $(PARTS)

# After a change to control.proto.
proto: $(READY) links
	PATH=$(BIN):$$PATH python -m grpc_tools.protoc -Istallscope/core=core --python_out=.links --grpc_python_out=.links \
		--mypy_out=quiet:.links --mypy_grpc_out=quiet:.links stallscope/core/control/control.proto

# mypy and editors cannot follow setuptools' package-dir mapping.
links:
	@mkdir -p .links/stallscope
	@for part in $(PARTS); do ln -sfn ../../$$part .links/stallscope/$$part; done

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
