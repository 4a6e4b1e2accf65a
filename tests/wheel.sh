#!/usr/bin/env bash
# Test the package as users get it: the built wheel, on the newest Python, outside the checkout,
# and without flashlight or kenlm. Arguments are passed to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
. local/environment.sh
. tests/suites.sh

python=$(find_python 'v >= (3, 15)' python3.15 python3) || { echo "$0 needs Python 3.15" >&2 && exit 1; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
ensure_environment "$scratch/environment" "$python"
export PATH=$scratch/environment/bin:$PATH

mkdir "$scratch/source"
cp -R plugins setup.cfg pyproject.toml README.md LICENSE "$scratch/source"
pip wheel --quiet --no-deps --wheel-dir "$scratch" "$scratch/source"
pip install --quiet "$(echo "$scratch"/fltop-*.whl)[torchaudio,calculus,graphs,hub,test]"
python -c 'import fltop, sys; sys.exit(not fltop.__file__.startswith(sys.prefix))'

pytest -m 'not peer' "${core_tests[@]}" "${flashlight_tests[@]}" "$@"
