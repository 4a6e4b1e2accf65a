"""fltop's benchmarks. Run `python -m benchmarks` in the checkout to list the tables."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Table(NamedTuple):
    """A benchmark. `function` is "module.function" in this package, and prints the table."""

    function: str
    summary: str

    @property
    def needs_k2(self) -> bool:
        return self.function.startswith("k2_")

    def load_function(self) -> Callable[[Path], None]:
        """Import the function, whose only argument is the data directory."""
        module, name = self.function.split(".")
        return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def get_k2_python() -> Path:
    """Return the interpreter of the k2 environment. PyPI's k2 requires Python 3.11."""
    return Path(os.environ.get("FLTOP_K2_PYTHON") or ROOT / ".venv-k2/bin/python")


TABLES = {
    "paper": Table("speed.time_paper_setting", "The paper's setting, against torchaudio"),
    "narrow": Table("speed.time_narrow_beam", "A narrow beam, against baselines tuned for speed"),
    "pieces": Table("speed.time_word_pieces", "1,025 word pieces without an LM"),
    "weak": Table("speed.time_weak_model", "A weak model with a high LM weight"),
    "noisy": Table("speed.time_noisy_speech", "Noisy speech with a lexicon, at the defaults"),
    "open-vocabulary": Table("speed.time_open_vocabulary", "A word LM without a lexicon"),
    "pyctcdecode": Table("speed.time_pyctcdecode", "The pyctcdecode plugin"),
    "streaming": Table("speed.time_streaming", "Latency per 200 ms chunk, against torchaudio"),
    "hard-inputs": Table("hard_inputs.time_hard_inputs", "Short, long, noisy and untrained input"),
    "peers": Table("tradeoff.plot_tradeoff", "WER against time; draws docs/peers.png"),
    "k2-curves": Table("k2_tables.print_curves", "The k2 points of `peers`, as JSON"),
    "k2-letters": Table("k2_tables.time_letters", "An HLG of letters, against k2"),
    "k2-pieces": Table("k2_tables.time_word_pieces", "An HLG of word pieces, against k2"),
    "k2-lattices": Table("k2_tables.compare_lattices", "Lattice density, rescored and oracle WER"),
    "kaldi": Table("next_gen_kaldi.time_hlg_fst", "An HLG.fst, against Kaldi's FasterDecoder"),
    "prefix-search": Table("next_gen_kaldi.time_prefix_search", "Against icefall's greedy search"),
    "accuracy": Table("accuracy_regression.compare_with_unpruned", "The defaults, for every model"),
    "agreement": Table("accuracy.compare_with_torchaudio", "Agreement, with pruning disabled"),
    "hotwords": Table("accuracy.measure_hotword_recall", "Recall and WER with 1,000 hotwords"),
    "words": Table("accuracy.measure_word_alignment", "Accuracy of word times and confidence"),
    "alignment": Table("alignment.time_forced_alignment", "Forced alignment, against torchaudio"),
    "study": Table("accuracy.run_pruning_study", "The paper's analyses; draws docs/study-*.png"),
    "live": Table("transcription.measure_live_wer", "Live audio, against offline transcription"),
    "transcribe": Table("transcription.time_command", "Against transformers' greedy pipeline"),
    "memory": Table("resources.measure_memory", "Peak memory for a ten-minute utterance"),
    "start-up": Table("resources.time_start_up", "Time to import, load and compile"),
    "vocab-size": Table("vocab_size.time_bpe_sweep", "Against one training for each size"),
    "vocab-size-papers": Table("vocab_size.reproduce_papers", "The two papers' figures"),
    "gpu": Table("gpu.time_gpu_decoding", "CUDA tensors, against CUCTCDecoder"),
    "gpu-checks": Table("gpu.run_gpu_checks", "The GPU tests and the demo recipe, then `gpu`"),
}
