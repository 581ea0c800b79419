#!/usr/bin/env bash
# usage: install.sh PYTHON SOURCE...
# Installs each source, without extras, in a fresh environment outside the checkout, and uses it.
set -euo pipefail

python=$1
shift
first_use=$(cd "$(dirname "$0")" && pwd)/first_use.py
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for source in "$@"; do
    "$python" -m venv --clear "$scratch/venv"
    "$scratch/venv/bin/pip" install --quiet "$source"
    (cd "$scratch" && venv/bin/python -I "$first_use")
    echo "Works: $source"
done
