#!/usr/bin/env bash
# Build stock flashlight-text and kenlm, with KenLM's build_binary, into a virtual environment,
# and add pyctcdecode. Tests, benchmarks and the recipe's table compare with them; fltop needs none.
# It needs g++ and CMake, and takes about two minutes.
#
# Usage: local/install_peers.sh [ENVIRONMENT]    (default: .venv)
set -euo pipefail
environment=$(cd "${1:-$(dirname "$0")/../.venv}" && pwd -P)
export PATH=$environment/bin:$PATH PIP_QUIET=1
for program in g++ cmake; do
  command -v $program >/dev/null || { echo "$0 needs $program" >&2 && exit 1; }
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

kenlm=$scratch/kenlm-0.3.0 flashlight=$scratch/flashlight-text-0.0.7
export CMAKE_POLICY_VERSION_MINIMUM=3.5 # CMake 4 rejects the minimum versions that both declare.
pip install --upgrade setuptools cython pybind11
pip download --no-deps --no-binary :all: --no-build-isolation kenlm==0.3.0 flashlight-text==0.0.7
for archive in *.tar.gz; do tar xzf "$archive"; done

# The C++ that comes with kenlm is from a Cython too old for this Python.
cython --cplus -3 "$kenlm/python/kenlm.pyx"
pip install --no-build-isolation "$kenlm"
site=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
g++ -O1 -DNDEBUG -DKENLM_MAX_ORDER=6 -I "$kenlm" "$kenlm/lm/build_binary_main.cc" \
  -L "$site" -lkenlm -Xlinker -rpath -Xlinker "$site" -o "$environment/bin/build_binary"

# If this directory exists, flashlight's build takes KenLM from KENLM_ROOT and downloads none.
build=$(python -c 'import sys, sysconfig
print(f"temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}")')
mkdir -p "$flashlight/build/$build/kenlm"
KENLM_ROOT=$kenlm CMAKE_PREFIX_PATH=$(python -m pybind11 --cmakedir) \
  pip install --no-build-isolation "$flashlight"

pip install --upgrade --no-deps pyctcdecode pygtrie # It pins NumPy 1, but runs on 2.
