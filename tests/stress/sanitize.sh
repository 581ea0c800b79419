#!/usr/bin/env bash
# usage: sanitize.sh address|thread PYTEST_ARGUMENTS...    (`make sanitize` sets up for it)
set -euo pipefail

kind=$1
shift
case $kind in
    address) sanitizers=address,undefined runtime=libasan.so ;;
    thread) sanitizers=thread runtime=libtsan.so ;;
    *) echo "There is no sanitizer '$kind'. Choose address or thread." >&2; exit 2 ;;
esac
folder=$PWD/build/sanitize-$kind
# The widest that this processor has, or the one that MAXMARGIN_SIMD names.
simd=$(python -c 'from maxmargin._native import INSTRUCTION_SET; print(INSTRUCTION_SET)')

rm -rf "$folder/site" "$folder"/report.*
python -m pip install --quiet --no-build-isolation --no-deps --target "$folder/site" . \
    -C build-dir="$folder/objects" -C install.strip=false \
    -C cmake.define.MAXMARGIN_SETS="$simd" -C cmake.define.MAXMARGIN_SANITIZE=$sanitizers

export PYTHONPATH=$folder/site MAXMARGIN_SIMD=$simd OPENBLAS_NUM_THREADS=1
# Reports go to files, since pytest would lose the output of a process that aborts.
# The interpreter leaks by design; `make stress` looks for growth instead.
export ASAN_OPTIONS=log_path=$folder/report:detect_leaks=0
export UBSAN_OPTIONS=log_path=$folder/report:print_stacktrace=1
# Before a fork, Arrow's allocator takes more locks than the deadlock detector can record.
export TSAN_OPTIONS=log_path=$folder/report:die_after_fork=0:detect_deadlocks=0
TSAN_OPTIONS+=:suppressions=$PWD/tests/stress/thread.supp
# The interpreter is not instrumented, so the runtime must be loaded before it, and with libstdc++
# to intercept exceptions. Older runtimes also need fixed addresses.
preload="$(g++ -print-file-name=$runtime) $(g++ -print-file-name=libstdc++.so)"
status=0
# With one instruction set built, there is no other to compare it with. Triton's interpreter is
# slow, and adds no native code of ours.
setarch -R env LD_PRELOAD="$preload" python -m pytest -q -k 'not interpreted' \
    --deselect tests/runtime/test_running.py::test_instruction_sets_agree_within_their_gaps \
    "$@" || status=$?

if compgen -G "$folder/report.*" > /dev/null; then
    cat "$folder"/report.*
    exit 1
fi
exit $status
