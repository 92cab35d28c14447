#!/usr/bin/env bash
# Unpacks a newer vLLM's Python code, to run over the CPU build's libraries, and pytest beside it: install.sh UV DIR
set -euo pipefail
uv=$1 dir=$2

rm -rf "$dir"
"$uv" pip install --quiet --python 3.11 --constraint constraints.txt --target "$dir/tools" pytest pytest-timeout hypothesis
"$uv" pip install --quiet --python 3.11 --target "$dir/vllm" --no-deps vllm==0.36.0 meteorjson
find "$dir/vllm/vllm" -name '*.so' -delete  # they need CUDA
touch "$dir/installed"
