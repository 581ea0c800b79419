#!/usr/bin/env bash
# usage: gpu.sh DATA_FOLDER [the benchmark's options]
# Builds with the packages that $PYTHON has, measures, and runs the CUDA tests. It needs no network.
# Each stage has a time limit of its own, and together they stay under ten minutes. A limit of 0
# skips its stage.
set -euo pipefail
: "${BUILD_SECONDS:=130}" "${TIMING_SECONDS:=300}" "${TEST_SECONDS:=120}"
: "${PYTHON:=python3}" "${DEVICE:=cuda}"

data=$(realpath "${1:?Name the folder of data sets.}")
shift
cd "$(dirname "$0")/.."
site=$PWD/build/gpu
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# An interrupt lets a stage print what it has found so far.
within() { timeout --foreground --signal INT --kill-after 8 "$@"; }

[[ $DEVICE != cuda* ]] ||
    "$PYTHON" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'

if ((BUILD_SECONDS)); then
    echo "== Building, for at most $BUILD_SECONDS s"
    # Only the widest instruction set would be loaded.
    widest=baseline
    grep -qsw avx2 /proc/cpuinfo && widest=avx2
    grep -qsw avx512_vnni /proc/cpuinfo && widest=avx512
    within "$BUILD_SECONDS" "$PYTHON" -m pip install --quiet --no-index --no-deps \
        --no-build-isolation --upgrade --target "$site" -Ccmake.define.MAXMARGIN_SETS=$widest . || {
        (($? == 124)) && echo "The build ran out of time. Another run goes on where it stopped."
        exit 1
    }
fi

status=0
if ((TIMING_SECONDS)); then
    echo "== Timing, from $SECONDS s on, for at most $TIMING_SECONDS s"
    within "$TIMING_SECONDS" "$PYTHON" -m benchmarks gpu --data "$data" --device "$DEVICE" \
        --timeout 80 "$@" || status=$?
fi

if ((TEST_SECONDS)); then
    echo "== Testing, from $SECONDS s on, for at most $TEST_SECONDS s"
    # Side by side, since most of their time goes to compiling.
    running=()
    for file in tests/backends/test_{contract,device,device_sharing}.py \
        tests/backends/torch/test_{rows,fused,fusion,transfers,variables}.py \
        tests/solvers/{smo/test_hostile_data,reduced_set/test_device}.py; do
        OMP_NUM_THREADS=1 within "$TEST_SECONDS" "$PYTHON" -m pytest -q --tb=line --maxfail 5 \
            -k cuda "$file" 2>&1 | sed -u "s|^|${file#tests/}: |" &
        running+=($!)
    done
    for each in "${running[@]}"; do wait "$each" || status=$?; done
fi
echo "== Ended after $SECONDS s, with status $status"
exit $status
