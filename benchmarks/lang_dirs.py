"""Lang dirs with the pruned trigram's HLG, built by the scripts in local/ and then cached."""

import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT
from benchmarks.common import read_words_of_subset

MODEL_BY_UNITS = {"letters": "wav2vec2", "pieces": "parakeet"}
COMPILER_BY_GRAPH = {"HLG.pt": "compile_hlg.py", "HLG.fst": "compile_fst.py"}


def run_local_script(script: str, *arguments: object) -> None:
    command = [sys.executable, ROOT / "local" / script, *arguments]
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def build_lang_dir(
    data: Path, units: str, graph: str = "HLG.pt", root: Path = ROOT / "build/langs"
) -> Path:
    """Return the lang dir `root / units`, after building the file `graph` in it if it is missing.

    `units` is "letters" or "pieces". The vocabulary is that of train-clean-100.
    """
    lang_dir = root / units
    if not (lang_dir / graph).exists():
        lang_dir.mkdir(parents=True, exist_ok=True)
        vocabulary, grammar = lang_dir / "vocabulary", lang_dir / "G.fst.txt"
        vocabulary.write_text("\n".join(set(read_words_of_subset(data, "train-clean-100"))))
        model_dir = data / MODEL_BY_UNITS[units]
        flags = ["--tokens", model_dir / "tokens.txt", "--lexicon", model_dir / "lexicon.txt"]
        run_local_script("prepare_lang.py", lang_dir, *flags, "--words", vocabulary)
        run_local_script("prepare_g.py", lang_dir, data / "lm/3gram-pruned.arpa.gz", grammar)
        run_local_script(COMPILER_BY_GRAPH[graph], lang_dir, grammar)
    return lang_dir
