#!/usr/bin/env bash
# Install the load tools that benchmarks/cpu.py compares with, each in its own environment under PEERS_HOME.
# inference-perf needs Python 3.12 or newer: name one in PEERS_PYTHON.
set -euo pipefail

home=${PEERS_HOME:-$HOME/.cache/toolsoak-peers}
mkdir -p "$home"
[ -x "$home/uv/bin/uv" ] || { python3 -m venv "$home/uv" && "$home/uv/bin/pip" install --quiet uv; }
uv=$home/uv/bin/uv

install() { # PYTHON NAME VERSION [OPTION...]
    [ -x "$home/$2/bin/$2" ] && return
    "$uv" venv --quiet --allow-existing --python "$1" "$home/$2"
    "$uv" pip install --quiet --python "$home/$2/bin/python" "$2==$3" "${@:4}"
}

# GuideLLM needs PyTorch, whose CPU build spares several gigabytes.
torch=(--torch-backend cpu)
[ -z "${PIP_FIND_LINKS:-}" ] || torch=(--find-links "$PIP_FIND_LINKS" 'torch==2.13.0+cpu')
install python3 aiperf 0.13.0
install python3 guidellm 0.8.1 "${torch[@]}"
install "${PEERS_PYTHON:-python3.12}" inference-perf 0.7.0
