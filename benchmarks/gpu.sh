#!/usr/bin/env bash
# usage: gpu.sh DATA_FOLDER [the benchmark's options]
# Builds with the packages that $PYTHON has, runs the CUDA tests and measures. It needs no network,
# and ends within ten minutes.
set -euo pipefail

data=$(realpath "${1:?Name the folder of data sets.}")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$PWD/build/gpu

in_time() { timeout --foreground --kill-after 5 $((SECONDS < 570 ? 570 - SECONDS : 1)) "$@"; }

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
in_time "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation \
    --upgrade --target "$site" .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# The times are worth having even if a test fails.
status=0
in_time "$python" -m pytest -q -k cuda tests/backends/device tests/training/test_device.py || status=$?
in_time "$python" -m benchmarks gpu --data "$data" --timeout 60 "$@" || status=$?
exit $status
