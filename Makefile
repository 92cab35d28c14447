PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint test-vllm proto

run: .venv/has-up  ## the gateway on port 8443 with a short demo; UPSTREAM=http://... puts it before a real vLLM
	@exec $(BIN)/saltgate up --demo $(if $(UPSTREAM),--upstream '$(UPSTREAM)')

test: lint  ## unit tests, and tests on a real Envoy
	$(BIN)/pytest -q -n 4 --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-vllm: .venv/has-dev $(if $(VLLM_URL),,.venv-vllm/installed)  ## on a real vLLM; VLLM_URL names a running one
	$(BIN)/pytest -v -s tests/vllm

proto: .venv/has-dev
	$(BIN)/python -m grpc_tools.protoc -Iextproc/sidecar/wire=proto --python_out=. --pyi_out=. proto/ext_proc.proto

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

.venv-vllm/installed: tests/vllm/install.sh | .venv/has-dev
	tests/vllm/install.sh $(BIN)/uv .venv-vllm
