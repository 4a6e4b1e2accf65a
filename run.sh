#!/usr/bin/env bash
# LibriSpeech from audio to a table of WER and decoding time. With no options it runs a small
# synthetic demo. Finished steps are skipped, so the same command resumes an interrupted run.
# docs/recipe.md is the manual.
#
# Usage: ./run.sh [--option value]...
set -eo pipefail

# BEGIN OPTIONS
stage=0              # the first stage to run
stop_stage=9         # the last stage to run
nj=                  # parallel jobs (default: one per core, up to 8)
work_dir=            # the parent of download/, data/ and exp/ (default: this script's directory)
python=              # an interpreter with the `recipe` extra (default: create .venv)

corpus=demo          # demo, mini, 100 or 960. It sets the defaults marked *
corpus_dir=          # the directory that contains the subsets (default: download them)
mirror=              # a mirror of https://www.openslr.org/resources
train_sets=          # * subset names, separated by spaces or commas
dev_sets=            # *
test_sets=           # *
dev_size=500         # utterances sampled from the dev sets, for validation and tuning
extra_text=          # * additional sentences for the vocabulary and the LM, one per line

vocab_size=          # the number of word pieces (default: as `fltop vocab-size` recommends)
bpe_type=bpe         # the sentencepiece model type: bpe or unigram
lm=                  # an ARPA file, a KenLM binary, or `official` (default: train a 4-gram)
graph_lm=            # a small ARPA file for HLG (default: a pruned 3-gram, or your --lm)
words=               # lexicon words in addition to the LM's, one per line

pretrained=          # a Hugging Face CTC model, instead of training
preset=              # * tiny, small, medium or large
epochs=              # * increase it to continue training
avg=                 # * the number of final epochs to average
max_duration=        # seconds of audio per batch and process (default: the preset's)
learning_rate=       # the peak learning rate (default: the preset's)
precision=           # float32, bfloat16 or float16 (default: float32; mixed for GPU training)
world_size=          # training processes per node (default: one per GPU; with --slurm, 1)

decoding_method=     # * greedy, torchaudio, cuctc, kaldi-hlg, k2-ctc, k2-hlg (--k2 adds the last two)
fltop=both           # on, off, or both for a comparison
settings=            # a file from `fltop tune`, for the torchaudio method (default: tune on dev)
top_n=               # FLToP's N, for every method
relative_threshold=  # FLToP's R
decode_every=1       # decode every Nth test utterance only
k2=false             # true: install PyPI's k2 in .venv-k2, and use it
k2_python=           # or an interpreter with your own k2 and the `graphs` extra

slurm=false          # true: submit every step to Slurm
slurm_options=       # sbatch options, such as "--partition=cpu --time=4:00:00"
slurm_gpu_options=   # additional options for GPU steps. Without them, no GPU is requested
nodes=1              # the number of training nodes
# END OPTIONS

root=$(cd "$(dirname "$0")" && pwd -P)
recipe=$root/recipes/librispeech
. "$root/runner/options.sh"
. "$root/local/environment.sh"
. "$root/runner/stages.sh"
parse_options "$@"

case $corpus in
  demo)
    : "${corpus_dir:=$recipe/demo}" "${extra_text:=$recipe/demo/extra-text.txt}"
    : "${train_sets:=train-demo}" "${dev_sets:=dev-demo}" "${test_sets:=test-demo}"
    : "${preset:=tiny}" "${epochs:=5}" "${avg:=1}" ;;
  mini)
    : "${train_sets:=train-clean-5}" "${dev_sets:=dev-clean-2}" "${test_sets:=test-clean}"
    : "${preset:=small}" "${epochs:=10}" "${avg:=1}" ;;
  100)
    : "${train_sets:=train-clean-100}" "${preset:=medium}" "${epochs:=30}" "${avg:=5}" ;;
  960)
    : "${train_sets:=train-clean-100 train-clean-360 train-other-500}"
    : "${preset:=large}" "${epochs:=30}" "${avg:=5}" ;;
  *) die "--corpus must be demo, mini, 100 or 960, not '$corpus'" ;;
esac
: "${dev_sets:=dev-clean dev-other}" "${test_sets:=test-clean test-other}"
if [[ $pretrained && $lm ]]; then train_sets=; fi # No step reads them then.

check_options
set_up_environments

download=$work_dir/download
data=$work_dir/data/$corpus
lm_file=${lm:-$data/lm/4-gram.arpa}
graph_lm_file=${graph_lm:-${lm:-$data/graph_lm/3-gram.pruned.arpa}}
if [[ $lm == official ]]; then
  lm_file=$download/lm/4-gram.arpa.gz
  graph_lm_file=${graph_lm:-$download/lm/3-gram.pruned.1e-7.arpa.gz}
fi

if begin_stage 0 "Download"; then
  parts=
  [[ $corpus_dir ]] || parts="$train_sets $dev_sets $test_sets"
  [[ $lm != official ]] || parts+=" lm"
  for part in $parts; do
    # Download locally, since compute nodes often have no internet access.
    slurm=false OPENSLR_MIRROR=$mirror run_step "$download/$part" \
      -- "$python" "$root/local/download.py" "$download/$part" "$part"
  done
  if [[ $slurm == true && $pretrained && ! -d $pretrained ]]; then
    slurm=false run_step "$download/$(basename "$pretrained")" \
      -- "$python" "$root/local/download_model.py" "$pretrained"
  fi
fi

if begin_stage 1 "Manifests"; then
  prepare_manifests() { # NAME "SUBSET..." [OPTION...]
    local directories=() subset
    for subset in $2; do directories+=("${corpus_dir:-$download/$subset/LibriSpeech}/$subset"); done
    run_step "$data/manifests/$1" --needs "${directories[@]}" \
      -- "$python" "$root/local/prepare_manifests.py" "$data/manifests/$1" "${directories[@]}" "${@:3}"
  }
  prepare_manifests dev "$dev_sets" --sample "$dev_size"
  for set in $test_sets; do prepare_manifests "$set" "$set"; done
  if [[ $train_sets ]]; then
    prepare_manifests train "$train_sets"
    run_step "$data/text" --needs "$data/manifests/train/text" ${extra_text:+"$extra_text"} \
      -- "$python" "$root/local/prepare_text.py" "$data/text/text" "$data/manifests/train/text" \
      ${extra_text:+--extra-text "$extra_text"}
  fi
fi

if begin_stage 2 "Features" && [[ ! $pretrained ]]; then
  run_step "$data/fbank/train" --shards "$data/manifests/train" \
    -- "$python" "$root/local/compute_fbank.py" --perturb-speed "$data/fbank/train"
  for set in dev $test_sets; do
    run_step "$data/fbank/$set" --shards "$data/manifests/$set" \
      -- "$python" "$root/local/compute_fbank.py" "$data/fbank/$set"
  done
fi

if begin_stage 3 "Vocabulary size" && [[ ! $pretrained && ! $vocab_size ]]; then
  run_step "$data/vocab_size_$bpe_type" --needs "$data/text" \
    -- "$python" "$root/local/choose_vocab_size.py" "$data/vocab_size_$bpe_type" \
    "$data/text/text" --model-type "$bpe_type"
fi

((stop_stage > 3)) || exit 0
if [[ $pretrained ]]; then
  units=$(basename "$pretrained")
  exp=$work_dir/exp/$corpus/$units
  model=(--pretrained "$pretrained")
  model_files=()
  if [[ -d $pretrained ]]; then model_files=(--needs "$pretrained"); fi
else
  [[ $vocab_size || -f $data/vocab_size_$bpe_type/size ]] || die "run stage 3, or give --vocab-size"
  units=${bpe_type}_${vocab_size:=$(<"$data/vocab_size_$bpe_type/size")}
  exp=$work_dir/exp/$corpus/${preset}_$units
  bpe_model=$data/$units/bpe.model
  model=(--bpe-model "$bpe_model")
  model_files=(--needs "$bpe_model")
fi
lang=$data/lang_$units
graph=$data/graph_$units
fst=$data/fst_$units

if begin_stage 4 "BPE model" && [[ ! $pretrained ]]; then
  run_step "$data/$units" --needs "$data/text" \
    -- "$python" "$root/local/train_bpe.py" "$bpe_model" "$data/text/text" \
    --vocab-size "$vocab_size" --model-type "$bpe_type"
fi

if begin_stage 5 "Language model, lexicon and graph"; then
  if [[ ! $lm ]]; then
    run_step "$data/lm" --needs "$data/text" \
      -- "$python" "$root/local/train_lm.py" "$lm_file" "$data/text/text"
  fi
  run_step "$lang" "${model_files[@]}" --needs "$lm_file" ${words:+"$words"} \
    -- "$python" "$root/local/prepare_lexicon.py" "$lang" "${model[@]}" --lm "$lm_file" \
    ${words:+--words "$words"}
  if uses_method k2-hlg kaldi-hlg && [[ ! $lm && ! $graph_lm ]]; then
    run_step "$data/graph_lm" --needs "$data/text" \
      -- "$python" "$root/local/train_lm.py" "$graph_lm_file" "$data/text/text" --order 3 --prune
  fi
  make_graph() { # PYTHON GRAPH_DIR [COMPILER]
    run_step "$2" --needs "$lang" "$graph_lm_file" \
      -- bash "$root/local/make_graph.sh" "$1" "$2" "$lang" "$graph_lm_file" "${@:3}"
  }
  if uses_method k2-hlg; then make_graph "$k2_python" "$graph"; fi
  if uses_method kaldi-hlg; then make_graph "$python" "$fst" compile_fst.py; fi
fi

if begin_stage 6 "Training" && [[ ! $pretrained ]]; then
  run_step "$exp/train" --keep-outdated --needs "$data/fbank/train" "$bpe_model" \
    --torchrun --nodes "$nodes" ${world_size:+--world-size "$world_size"} \
    --extra="--epochs=$epochs" ${precision:+"--extra=--precision=$precision"} \
    -- "$python" "$recipe/train.py" "$exp/train" --preset "$preset" --bpe-model "$bpe_model" \
    --train "$data/fbank/train" --dev "$data/fbank/dev" \
    ${max_duration:+--max-duration "$max_duration"} \
    ${learning_rate:+--learning-rate "$learning_rate"}
  run_step "$exp/model" --needs "$exp/train/epoch-$epochs.pt" \
    -- "$python" "$recipe/average.py" "$exp/model/model.pt" "$exp/train" \
    --epoch "$epochs" --avg "$((avg < epochs ? avg : epochs))"
fi

if begin_stage 7 "Emissions"; then
  cuts=$data/manifests
  if [[ ! $pretrained ]]; then
    cuts=$data/fbank model=(--model "$exp/model/model.pt") model_files=(--needs "$exp/model")
  fi
  for set in dev $test_sets; do
    run_step "$exp/emissions/$set" --gpu "${model_files[@]}" --shards "$cuts/$set" \
      -- "$python" "$recipe/emit.py" "${model[@]}" ${precision:+--precision "$precision"} \
      "$exp/emissions/$set"
  done
fi

if begin_stage 8 "LM weights, pruning and beam, on dev"; then
  dev=(--nj 1 --shards "$exp/emissions/dev" --needs "$data/manifests/dev/text")
  if uses_method torchaudio && [[ ! $settings ]]; then
    run_step "$exp/tune" "${dev[@]}" --needs "$lang" "$lm_file" \
      -- "$python" -m fltop tune --out "$exp/tune" --overwrite --text "$data/manifests/dev/text" \
      --tokens "$lang/tokens.txt" --lexicon "$lang/lexicon.txt" --lm "$lm_file"
  fi
  tune_graph() { # OUTPUT GRAPH_DIR FILE
    run_step "$1" "${dev[@]}" --needs "$2" \
      -- "$python" "$recipe/tune_graph.py" --graph "$2/$3" \
      --text "$data/manifests/dev/text" "$1/settings.json"
  }
  if uses_method k2-hlg; then tune_graph "$exp/tune_graph" "$graph" HLG.pt; fi
  if uses_method kaldi-hlg; then tune_graph "$exp/tune_fst" "$fst" HLG.fst; fi
fi

if begin_stage 9 "Decoding"; then
  emissions=() references=() decoded=()
  for set in $test_sets; do
    emissions+=("$exp/emissions/$set") references+=("$data/manifests/$set")
  done
  decode_test_sets() { # PYTHON LANG_DIR [LM] [SETTINGS]: decode with each variant of $method.
    for variant in $(list_variants "$method"); do
      local output=$exp/decode/$method-$variant pruning=() gpu=
      if [[ $variant == fltop ]]; then
        pruning=(${top_n:+--top-n "$top_n"})
        pruning+=(${relative_threshold:+--relative-threshold "$relative_threshold"})
      fi
      if [[ $method == cuctc || $method == k2-* ]]; then gpu=--gpu; fi
      run_step "$output" $gpu --shards "${emissions[@]}" --needs "$2" ${3:+"$3"} ${4:+"$4"} \
        -- "$1" "$recipe/decode.py" --method "$method" --variant "$variant" --lang-dir "$2" \
        ${3:+--lm "$3"} ${4:+--settings "$4"} "${pruning[@]}" --every "$decode_every" "$output"
      decoded+=("$output")
    done
  }
  for method in $decoding_method; do
    case $method in
      greedy | cuctc) decode_test_sets "$python" "$lang" ;;
      torchaudio) decode_test_sets "$python" "$lang" "$lm_file" "${settings:-$exp/tune/settings.json}" ;;
      kaldi-hlg) decode_test_sets "$python" "$fst" "" "$exp/tune_fst/settings.json" ;;
      k2-ctc) decode_test_sets "$k2_python" "$lang" ;;
      k2-hlg) decode_test_sets "$k2_python" "$graph" "" "$exp/tune_graph/settings.json" ;;
    esac
  done
  slurm=false run_step "$exp/results" --needs "${decoded[@]}" "${references[@]}" \
    -- "$python" "$recipe/score.py" "$exp/results" \
    --decoded "${decoded[@]}" --manifests "${references[@]}"

  echo && cat "$exp/results/results.md" && echo
  echo "Transcripts and errors are in $exp/results."
  [[ $corpus_dir != "$recipe/demo" ]] || echo "The demo's speech is synthetic."
  if [[ ${decoded[*]} == *torchaudio-unpruned* ]]; then
    echo "torchaudio's decoder needs flashlight-text, so the baseline is fltop's unpruned search."
    echo "For the stock row, run local/install_peers.sh (it needs g++ and CMake), and rerun."
  fi
  [[ $k2_python ]] || echo "For k2's rows, add --k2, or --k2-python with your own k2."
fi
