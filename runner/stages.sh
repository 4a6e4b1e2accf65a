# shellcheck shell=bash disable=SC2154
# The functions with which run.sh sets up its environments and runs its steps.

set_up_environments() {
  if [[ ! $python ]]; then
    python=$(find_recipe_python)
    ensure_environment "$root/.venv" "$python" install_recipe
    python=$root/.venv/bin/python
  fi
  if [[ $k2 == true && ! $k2_python ]]; then
    k2_python=$(find_k2_python) || die "--k2 needs Python 3.11 on x86-64 Linux; use --k2-python"
    ensure_environment "$root/.venv-k2" "$k2_python" install_k2
    k2_python=$root/.venv-k2/bin/python
  fi
  require_modules --python "$python" recipe fltop lhotse torchaudio
  if uses_method kaldi-hlg; then require_modules --python "$python" graphs kaldifst kaldi_decoder kaldilm; fi
  [[ ! $k2_python ]] || require_modules --k2-python "$k2_python" graphs fltop k2 kaldilm
  [[ ! $settings ]] || check_settings
  if [[ ! $nj ]]; then
    nj=$("$python" -c 'from fltop.runtime.threads import get_core_count; print(get_core_count())')
    nj=$((nj < 8 ? nj : 8))
  fi
  # By default torch's OpenMP threads busy-wait. If another program occupies a core, they take
  # CPU time from the thread that they are waiting for.
  export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE}
}

require_modules() { # FLAG PYTHON EXTRA MODULE...
  local script='import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))'
  "$2" -c "$script" "${@:4}" || die "$1: $2 needs ${*:4}; install them with pip install '${root}[$3]'"
}

check_settings() {
  local script='import sys, fltop.runtime.process, fltop.options
fltop.runtime.process.run_script(lambda: fltop.options.read_settings(sys.argv[1]) and None)'
  local message
  message=$("$python" -c "$script" "$settings" 2>&1) || die "--settings: ${message#*error: }"
}

begin_stage() { # NUMBER TITLE: print the title, or fail if the stage is not selected.
  ((stage <= $1 && $1 <= stop_stage)) && echo "$(date '+%F %T') Stage $1: $2"
}

# Run a step locally, or on Slurm with --slurm. See step.py for the arguments.
run_step() {
  local slurm_arguments=()
  if [[ $slurm == true ]]; then
    slurm_arguments=("--slurm=$slurm_options" ${slurm_gpu_options:+"--slurm-gpu=$slurm_gpu_options"})
  fi
  "$python" "$root/runner/step.py" --work-dir "$work_dir" --nj "$nj" "${slurm_arguments[@]}" "$@"
}

uses_method() { # METHOD...: succeed if --decoding-method includes any of them.
  local name
  for name; do [[ " $decoding_method " != *" $name "* ]] || return 0; done
  return 1
}

list_variants() { # METHOD
  local baseline=stock
  [[ $1 != torchaudio ]] || has_flashlight "$python" || baseline=unpruned
  case $1-$fltop in
    greedy-* | *-off) echo $baseline ;;
    *-on) echo fltop ;;
    *) echo $baseline fltop ;;
  esac
}
