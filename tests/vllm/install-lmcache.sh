#!/usr/bin/env bash
# Installs LMCache into a folder of its own, for the Python of install.sh to import: install-lmcache.sh UV VENV DIR
# Some of its dependencies need CUDA. The code that builds its keys needs only these and what vLLM has brought.
set -euo pipefail
uv=$1 venv=$2 dir=$3

"$uv" pip install --quiet --python "$venv/bin/python" --target "$dir" --no-deps \
  lmcache==0.5.6 aiofile==3.12.3 aiofiles==25.1.0 caio==1.0.0 sortedcontainers==2.4.0
touch "$dir/installed"
