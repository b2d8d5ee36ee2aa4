#!/bin/sh
# Installs the trainer with TensorFlow's TPU build into a virtual environment of its own.
#
#   docker/setup-tpu.sh [FOLDER]    FOLDER is .venv-tpu unless given; PYTHON chooses the interpreter.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:-$root/.venv-tpu}
python=${PYTHON:-$(command -v python3.11 || echo python3)}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "The trainer needs Python 3.11. Install it (apt-get install python3.11-venv), or set PYTHON." >&2
    exit 2
fi

"$python" -m venv "$venv"
if "$venv/bin/pip" show --quiet tensorflow 2>/dev/null; then
    echo "$venv holds plain TensorFlow, whose files the TPU build would overwrite. Name another folder." >&2
    exit 2
fi
"$venv/bin/pip" install --no-deps --requirement "$root/docker/requirements-tpu.txt"
"$venv/bin/pip" install --no-deps --editable "$root"
"$venv/bin/python" -c 'from trainer.runtime.environment import prepare; prepare(); import tensorflow_text'

echo "Ready: $venv/bin/python -m trainer --gin_file=gin/quickstart.gin"
