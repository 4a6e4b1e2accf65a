#!/usr/bin/env bash
# Create the virtual environments if necessary, and run the tests. Arguments are passed to pytest.
#
# There are two environments, because PyPI's k2 needs Python 3.11, torch 1.13 and NumPy 1. If the
# arguments name tests, only their environment is used: .venv-k2 for tests/k2, otherwise .venv.
#
# With FLTOP_SKIP_CORE=1, a full run omits from .venv the core tests that tests/wheel.sh runs.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
. local/environment.sh
. tests/suites.sh

ensure_main_environment() {
  local python
  python=$(find_recipe_python)
  ensure_environment "$root/.venv" "$python" install_recipe install_tests install_peers
}

ensure_k2_environment() {
  local python
  if python=$(find_k2_python); then
    ensure_environment "$root/.venv-k2" "$python" install_k2
    export FLTOP_K2_PYTHON=$root/.venv-k2/bin/python
  else
    echo "k2's tests do NOT run: PyPI's k2 wheel needs Python 3.11 on x86-64 Linux." >&2
    [[ -z ${FLTOP_NO_SKIPS:-} ]]
  fi
}

run_k2_tests() { [[ -z ${FLTOP_K2_PYTHON:-} ]] || NUMBA_BOUNDSCHECK=1 .venv-k2/bin/pytest "$@"; }

# k2 pins its torch, so pip fails if an extra needs another one.
check_extras_beside_k2() {
  [[ -z ${FLTOP_K2_PYTHON:-} ]] ||
    .venv-k2/bin/pip install --quiet --dry-run .venv-k2/k2-*.whl -e '.[cuda,torchaudio,transcribe]'
}

case " $* " in
  *" tests/k2"*) ensure_k2_environment; run_k2_tests "$@" ;;
  *" tests/recipe"*) ensure_main_environment; ensure_k2_environment; .venv/bin/pytest "$@" ;;
  *" tests/"*) ensure_main_environment; .venv/bin/pytest "$@" ;;
  *)
    ensure_main_environment
    ensure_k2_environment
    # Three concurrent jobs of one thread each. The background jobs' logs are printed at the end.
    export OMP_NUM_THREADS=1
    log_directory=$(mktemp -d)
    trap 'rm -rf "$log_directory"' EXIT
    .venv/bin/pytest tests/recipe "$@" >"$log_directory/recipe" 2>&1 &
    recipe_pid=$!
    { run_k2_tests tests/k2 "${bounds_checked_tests[@]}" "$@" && check_extras_beside_k2; } \
      >"$log_directory/k2" 2>&1 &
    k2_pid=$!
    status=0
    if [[ -n ${FLTOP_SKIP_CORE:-} ]]; then
      .venv/bin/pytest "${core_tests[@]/#/--ignore=}" "$@" || status=$?
      .venv/bin/pytest -m peer "${core_tests[@]}" "$@" || status=$?
    else
      .venv/bin/pytest "$@" || status=$?
    fi
    for pid in $k2_pid $recipe_pid; do wait "$pid" || status=$?; done
    cat "$log_directory"/*
    exit $status
    ;;
esac
