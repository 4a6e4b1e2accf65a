# shellcheck shell=bash disable=SC2154
# The virtual environments of run.sh and tests/run.sh, which set `root` to the checkout.

# Create the environment unless it has PYTHON's version. Then call each installer that has not run
# since setup.cfg or this file changed.
ensure_environment() { # DIRECTORY PYTHON INSTALLER...
  local install marker version='import sys; print(sys.version_info[:2])'
  if [[ $("$1/bin/python" -c "$version" 2>/dev/null) != "$("$2" -c "$version")" ]]; then
    echo "Creating $1. With torch, it takes several GB." >&2
    "$2" -m venv --clear "$1"
  fi
  for install in "${@:3}"; do
    marker=$1/ready-$install
    if [[ ! $marker -nt $root/setup.cfg || ! $marker -nt $root/local/environment.sh ]]; then
      echo "$1: ${install//_/ }" >&2
      "$install" "$1"
      touch "$marker"
    fi
  done
}

find_python() { # CONDITION CANDIDATE...: print the first whose version `v` meets the condition.
  local python
  for python in "${@:2}"; do
    "$python" -c "import sys; v = sys.version_info[:2]; sys.exit(not ($1))" 2>/dev/null &&
      echo "$python" && return
  done
  return 1
}

# 3.14 comes first, since lilcom has no wheel for 3.15 yet.
find_recipe_python() {
  local candidates=(python3.14 python3.15 python3)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  find_python 'v >= (3, 14)' "${candidates[@]}" ||
    { echo "The recipe and the tests need Python 3.14 or later; set PYTHON to its path." >&2 && false; }
}

find_k2_python() { [[ $(uname -sm) == "Linux x86_64" ]] && find_python 'v == (3, 11)' python3.11; }

install_latest() { "$1/bin/pip" install --quiet --upgrade --upgrade-strategy eager "${@:2}"; }

install_recipe() {
  install_latest "$1" pip
  install_latest "$1" --only-binary lilcom lilcom 2>/dev/null || compile_lilcom "$1"
  # PyPI's torchaudio imports only with a CUDA build of torch, even without a GPU.
  install_latest "$1" -e "${root}[recipe]"
}

# lilcom's build would download an old pybind11. Point it at an empty project, and use PyPI's.
compile_lilcom() (
  install_latest "$1" pybind11
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  touch "$scratch/CMakeLists.txt"
  echo "find_package(pybind11 REQUIRED)" >"$scratch/first.cmake"
  pybind11_DIR=$("$1/bin/python" -c 'import pybind11; print(pybind11.get_cmake_dir())')
  LILCOM_CMAKE_ARGS="-DFETCHCONTENT_SOURCE_DIR_PYBIND11=$scratch"
  LILCOM_CMAKE_ARGS+=" -DCMAKE_PROJECT_INCLUDE=$scratch/first.cmake"
  export pybind11_DIR LILCOM_CMAKE_ARGS
  install_latest "$1" lilcom
)

install_tests() { install_latest "$1" -e "${root}[cuda,graphs,test,lint]"; }

install_peers() {
  "$1/bin/python" -c 'import flashlight.lib.text.decoder, pyctcdecode' 2>/dev/null ||
    "$root/local/install_peers.sh" "$1"
}

has_flashlight() { "$1" -c 'import flashlight.lib.text.decoder' 2>/dev/null; }

# k2's wheels have invalid tags. Only an older pip reads them, and only these options make it select
# the wheel for Python 3.11.
install_k2() {
  "$1/bin/pip" install --quiet pip==24.0
  "$1/bin/pip" download --quiet --dest "$1" --no-deps --only-binary=:all: \
    --implementation 1 --python-version 1 --ignore-requires-python k2==1.23.4
  install_latest "$1" "$1"/k2-*.whl 'numpy==1.26.*' -e "${root}[calculus,graphs,test]"
}
