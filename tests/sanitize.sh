#!/usr/bin/env bash
# Runs GPU tests under one tool of compute-sanitizer.
# Usage: sanitize.sh PYTHON memcheck|racecheck|initcheck [pytest arguments]
set -euo pipefail
python=$1
tool=$2
shift 2

# The other tests are too slow for racecheck, and fill their buffers first, which blinds initcheck.
tests="kernel_part"
options="--kernel-name kns=jax_gemm"
case $tool in
memcheck)
  tests="gpu and not heavy"
  options+=" --destroy-on-device-error kernel"
  finding='Invalid __global__'
  ;;
racecheck) finding='Race reported' ;;
initcheck)
  options="" # it must see what XLA's kernels write
  set -- --plain-stores "$@" # it does not see what the copy engine writes
  finding='Uninitialized __global__'
  ;;
*)
  echo "sanitize.sh: the tool must be memcheck, racecheck or initcheck, not $tool." >&2
  exit 2
  ;;
esac
logs=$(mktemp -d)

# On any exit, so that a run which is cut short still shows what the sanitizers found.
report() {
  local status=$?
  if grep -shvE 'COMPUTE-SANITIZER|SUMMARY: 0 (errors|hazards)' "$logs"/worker.*; then
    status=1
  elif [ "$status" = 0 ]; then
    echo "$tool: nothing found."
  fi
  rm -r "$logs"
  exit "$status"
}
trap report EXIT
trap 'exit 130' INT TERM

# XLA's other allocators, "platform" too, hide a buffer inside a larger allocation.
export XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_PYTHON_CLIENT_PREALLOCATE=false
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0" # timings mean nothing here
sanitizer="compute-sanitizer --tool $tool $options --report-api-errors no"
sanitizer+=" --show-backtrace no --print-limit 20"
# Tests can stall if the sanitizer follows the processes that XLA starts.
sanitizer+=" --target-processes application-only --require-cuda-init no"

$sanitizer "$python" "$(dirname "$0")/planted_fault.py" "$tool" >"$logs/planted" 2>&1 || true
if ! grep -q "$finding" "$logs/planted"; then
  cat "$logs/planted"
  echo "$tool: the planted fault went unseen, so a clean run would mean nothing." >&2
  exit 1
fi
echo "$tool: the planted fault was seen."

# A sanitizer for each worker, because one that watches them all crashes.
workers=${WORKERS:-$(($(nproc) < 12 ? $(nproc) : 12))}
# A test that stalls prints its stack and fails, and a new worker goes on with the rest. With
# --dist loadgroup it would be given the same test again.
"$python" -m pytest -m "$tests" --require-gpu --dist load \
  -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true \
  --tx "$workers*popen//python=$sanitizer --log-file $logs/worker.%p $python" "$@"
if ! compgen -G "$logs/worker.*" >/dev/null; then
  echo "$tool: no test ran under the sanitizer. Leave out pytest's -n." >&2
  exit 1
fi
