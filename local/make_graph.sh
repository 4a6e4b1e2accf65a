#!/usr/bin/env bash
# Build an icefall lang dir with its HLG.pt, for which PYTHON must have k2, or with its HLG.fst.
# Usage: make_graph.sh PYTHON GRAPH_DIR LANG_DIR ARPA [compile_hlg.py | compile_fst.py]
set -euo pipefail
python=$1 graph=$2 lang=$3 arpa=$4 script_dir=$(dirname "$0")

"$python" "$script_dir/prepare_lang.py" "$graph" \
  --tokens "$lang/tokens.txt" --lexicon "$lang/lexicon.txt"
"$python" "$script_dir/prepare_g.py" "$graph" "$arpa" "$graph/G.fst.txt"
"$python" "$script_dir/${5:-compile_hlg.py}" "$graph" "$graph/G.fst.txt"
