#!/usr/bin/env bash
# Runs the small GPU tests under compute-sanitizer. Usage: memcheck.sh PYTHON [pytest arguments]
set -euo pipefail
python=$1
shift
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT

# XLA's other allocators, "platform" too, hide an overrun inside a larger allocation.
export XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_PYTHON_CLIENT_PREALLOCATE=false
sanitizer="compute-sanitizer --tool memcheck --report-api-errors no --kernel-name kns=jax_gemm"
sanitizer+=" --destroy-on-device-error kernel --show-backtrace no --print-limit 20"
# Watching the compilers that XLA starts would only cost time.
sanitizer+=" --target-processes application-only --require-cuda-init no"

$sanitizer "$python" "$(dirname "$0")/overrun.py" >"$logs/overrun" 2>&1 || true
if ! grep -q 'Invalid __global__' "$logs/overrun"; then
  cat "$logs/overrun"
  echo "memcheck: the planted overrun went unseen, so a clean run would mean nothing." >&2
  exit 1
fi
echo "memcheck: the planted overrun was seen."

# A sanitizer for each worker, because one that watches them all crashes.
workers=$(($(nproc) < 12 ? $(nproc) : 12))
status=0
"$python" -m pytest -m "gpu and not heavy" --require-gpu -o faulthandler_timeout=120 \
  --tx "$workers*popen//python=$sanitizer --log-file $logs/worker.%p $python" "$@" || status=$?
if grep -hvE 'COMPUTE-SANITIZER|ERROR SUMMARY: 0 errors' "$logs"/worker.*; then
  exit 1
fi
[ "$status" != 0 ] || echo "memcheck: no bad access in $(find "$logs" -name 'worker.*' | wc -l) workers."
exit "$status"
