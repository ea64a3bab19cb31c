#!/usr/bin/env bash
# Runs the small GPU tests under compute-sanitizer. Usage: memcheck.sh PYTHON [pytest arguments]
set -euo pipefail
python=$1
shift
logs=$(mktemp -d)

# On any exit, so that a run which is cut short still shows what the sanitizers found.
report() {
  local status=$?
  if grep -shvE 'COMPUTE-SANITIZER|ERROR SUMMARY: 0 errors' "$logs"/worker.*; then
    status=1
  elif [ "$status" = 0 ]; then
    echo "memcheck: no bad access."
  fi
  rm -r "$logs"
  exit "$status"
}
trap report EXIT
trap 'exit 130' INT TERM

# XLA's other allocators, "platform" too, hide an overrun inside a larger allocation.
export XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_PYTHON_CLIENT_PREALLOCATE=false
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0" # timings mean nothing here
sanitizer="compute-sanitizer --tool memcheck --report-api-errors no --kernel-name kns=jax_gemm"
sanitizer+=" --destroy-on-device-error kernel --show-backtrace no --print-limit 20"
# Tests can stall if the sanitizer follows the processes that XLA starts.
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
# A test that stalls prints its stack and fails, and a new worker goes on with the rest. With
# --dist loadgroup it would be given the same test again.
"$python" -m pytest -m "gpu and not heavy" --require-gpu --dist load \
  -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true \
  --tx "$workers*popen//python=$sanitizer --log-file $logs/worker.%p $python" "$@"
if ! compgen -G "$logs/worker.*" >/dev/null; then
  echo "memcheck: no test ran under the sanitizer. Leave out pytest's -n." >&2
  exit 1
fi
