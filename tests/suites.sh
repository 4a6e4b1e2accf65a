# shellcheck shell=bash disable=SC2034
# The lists of tests that tests/run.sh and tests/wheel.sh select. Source it in the checkout's root.
shopt -s extglob

# Tests of the core, which need no toolkit. The excluded files need transformers' tokenizers.
core_tests=(
  tests/{alignment,decoder,lm,search} tests/cli/test_decode.py tests/pruning/test_cpu.py
  tests/vocabulary/test_!(tokens|token_formats).py
)

# Tests of code that behaves differently without flashlight-text, so they run with and without it.
flashlight_tests=(tests/torchaudio tests/cli/test_run.py)

# Tests that also run in .venv-k2: with NumPy 1.26, torch 1.13 and Numba's bounds checks.
bounds_checked_tests=(
  tests/{files,search} tests/cli/test_decode.py tests/decoder/test_stream.py
  tests/pruning/test_{cpu,k2_input}.py tests/test_fuzzing.py
)
