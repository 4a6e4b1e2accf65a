# shellcheck shell=bash disable=SC2154
# run.sh's options. Its block between BEGIN OPTIONS and END OPTIONS declares and documents them.

die() {
  echo "run.sh: error: $*" >&2
  exit 2
}

list_declared_options() { sed -n '/^# BEGIN OPTIONS/,/^# END OPTIONS/{/^#/!p;}' "$root/run.sh"; }

print_help() {
  sed -n '2,/^set /s/^# \{0,1\}//p' "$root/run.sh"
  list_declared_options | awk -F ' *# ' '
    !NF { print; next }
    { split($1, part, "="); gsub("_", "-", part[1]); printf "  --%-20s %s\n", part[1] " " part[2], $2 }'
  printf '\nStages:\n'
  sed -n 's/^if begin_stage \([0-9]*\) "\([^"]*\)".*/  \1  \2/p' "$root/run.sh"
}

# As in Kaldi, --stop-stage 3 sets stop_stage. A boolean option without a value is true.
parse_options() {
  local flag name value declared
  declared=$'\n'$(list_declared_options)
  while (($#)); do
    if [[ $1 == -h || $1 == --help ]]; then print_help && exit; fi
    flag=${1%%=*} name=${flag#--} name=${name//-/_}
    [[ $flag == --* && $declared == *$'\n'"$name="* ]] || die "unknown option '$1'; see --help"
    if [[ $1 == *=* ]]; then
      value=${1#*=}
    elif [[ $declared == *$'\n'"$name=false"* && $2 != true && $2 != false ]]; then
      value=true
    elif (($# < 2)) || [[ $2 == --* && $name != slurm*options ]]; then
      die "$flag needs a value"
    else
      shift && value=$1
    fi
    printf -v "$name" %s "$value"
    shift
  done
}

require_pattern() { # PATTERN DESCRIPTION NAME...: each option, if it is set, must match.
  local name
  for name in "${@:3}"; do
    [[ ! ${!name} || ${!name} =~ ^($1)$ ]] || die "--${name//_/-} must be $2, not '${!name}'"
  done
}

# Paths are part of a step's signature, so they are made absolute.
require_path() { # TEST DESCRIPTION NAME...: each option, if it is set, must pass `test TEST`.
  local name
  for name in "${@:3}"; do
    [[ ${!name} ]] || continue
    test "$1" "${!name}" || die "--${name//_/-}: there is no $2 '${!name}'"
    printf -v "$name" %s "$(cd "$(dirname -- "${!name}")" && pwd -P)/$(basename -- "${!name}")"
    if [[ -d ${!name} ]]; then printf -v "$name" %s "$(cd "${!name}" && pwd -P)"; fi
  done
}

# Reject invalid options now, instead of after days of training.
check_options() {
  local name method subset
  for name in train_sets dev_sets test_sets decoding_method; do
    printf -v "$name" %s "${!name//,/ }"
  done
  for name in stage stop_stage dev_size bpe_type fltop decode_every nodes k2 slurm; do
    [[ ${!name} ]] || die "--${name//_/-} needs a value"
  done
  require_pattern '0|[1-9][0-9]*' "a non-negative integer" stage stop_stage
  require_pattern '[1-9][0-9]*' "a positive integer" \
    nj dev_size vocab_size epochs avg world_size decode_every nodes
  require_pattern 'all|[1-9][0-9]*' "a positive integer, or all" top_n
  require_pattern '[0-9]*\.?[0-9]*[1-9][0-9]*\.?0*(e-[0-9]+)?' "a positive number" \
    max_duration learning_rate
  require_pattern '0|0?\.[0-9]+|[0-9.]+e-[0-9]+' "in [0, 1)" relative_threshold
  require_pattern 'true|false' "true or false" k2 slurm
  require_pattern 'bpe|unigram' "bpe or unigram" bpe_type
  require_pattern 'tiny|small|medium|large' "tiny, small, medium or large" preset
  require_pattern 'float32|bfloat16|float16' "float32, bfloat16 or float16" precision
  require_pattern 'on|off|both' "on, off or both" fltop
  require_pattern '[[:alnum:] ._-]+' "names of subsets" train_sets dev_sets test_sets
  ((stage <= stop_stage && stage <= 9)) ||
    die "there is no stage from $stage to $stop_stage; the stages are 0 to 9"

  mkdir -p -- "${work_dir:=$root}"
  require_path -d directory work_dir corpus_dir
  require_path -f file extra_text graph_lm words settings
  [[ $lm == official ]] || require_path -f file lm
  [[ ! -d $pretrained ]] || require_path -d directory pretrained
  if [[ $corpus_dir ]]; then
    [[ ! -d $corpus_dir/LibriSpeech ]] || corpus_dir+=/LibriSpeech
    for subset in $train_sets $dev_sets $test_sets; do
      [[ -d $corpus_dir/$subset ]] ||
        die "$corpus_dir has no $subset; name its subsets with --train-sets, --dev-sets and --test-sets"
    done
  fi
  for subset in $test_sets; do
    [[ $subset != dev && $subset != train ]] || die "a test set cannot be named '$subset'"
  done

  if [[ ! $decoding_method ]]; then
    decoding_method="greedy torchaudio"
    # A large corpus's graph takes gigabytes to build, and --lm may not be an ARPA file.
    if [[ $corpus == demo && ! $lm ]]; then decoding_method+=" kaldi-hlg"; fi
    if [[ $k2 == true || $k2_python ]]; then decoding_method+=" k2-ctc k2-hlg"; fi
  fi
  for method in $decoding_method; do
    case $method in
      greedy | torchaudio | cuctc | kaldi-hlg) ;;
      k2-ctc | k2-hlg) [[ $k2 == true || $k2_python ]] || die "$method needs --k2 or --k2-python" ;;
      *) die "--decoding-method must be greedy, torchaudio, cuctc, kaldi-hlg, k2-ctc or k2-hlg, not '$method'" ;;
    esac
  done
  if [[ $slurm == true ]]; then
    command -v sbatch >/dev/null || die "--slurm needs sbatch, which is not on PATH"
  elif [[ $nodes != 1 || $slurm_options || $slurm_gpu_options ]]; then
    die "--nodes, --slurm-options and --slurm-gpu-options need --slurm"
  fi
}
