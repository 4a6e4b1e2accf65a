"""Agreement with torchaudio, hotword recall, word alignment, and the paper's pruning study."""

import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torchaudio.functional import forced_align
from torchaudio.models.decoder import ctc_decoder as stock_ctc_decoder

import fltop
from benchmarks import ROOT
from benchmarks.common import (
    PAD_AS_BLANK,
    PAPER_OPTIONS,
    Corpus,
    get_model_files,
    load_corpus,
    print_table,
    read_words_of_subset,
)
from benchmarks.decoders import (
    PYCTCDECODE_WEIGHTS,
    build_pyctcdecode_decoder,
    build_tuned_decoder,
    make_decoder_case,
    make_pyctcdecode_case,
)
from benchmarks.timing import run_benchmark
from fltop.evaluation.wer import align_words
from fltop.torchaudio import ctc_decoder
from fltop.tuning import DevSet, plot, study
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.tokens import Tokens

sys.path.append(str(ROOT / "tests"))  # The reference implementation of word times is there.
from reference import find_token_runs, find_word_spans

HOTWORD_COUNT = 1000
MAX_RARE_WORD_COUNT = 2  # Occurrences in train-clean-100, which is the LM's training text.
BASELINE_HOTWORD_WEIGHT = 7  # Tuned on the dev sets, as fltop's default is.


def compare_with_torchaudio(data: Path) -> None:
    options = get_model_files(data, "wav2vec2") | PAD_AS_BLANK | PAPER_OPTIONS
    baseline = stock_ctc_decoder(**options)
    plugin = ctc_decoder(**options, relative_threshold=0)
    subsets = sorted(path.stem for path in (data / "wav2vec2").glob("*.npz"))
    corpus = load_corpus(data, "wav2vec2", *subsets)
    equal_count = better_count = 0
    for emissions in corpus.emissions:
        batch = torch.from_numpy(emissions)[None]
        expected, actual = baseline(batch)[0][0], plugin(batch)[0][0]
        equal_count += actual.words == expected.words and actual.score > expected.score - 1e-3
        better_count += actual.words != expected.words and actual.score > expected.score
    header = ["Utterances", "Same words, score no lower", "Different words, higher score"]
    row = [len(corpus.emissions), equal_count, better_count]
    print_table("Pruning disabled, against torchaudio", header, [row])


def select_hotwords(data: Path, corpus: Corpus) -> list[str]:
    """Return all rare words of `corpus`, and rare distractors up to `HOTWORD_COUNT` in total."""
    counts = Counter(read_words_of_subset(data, "train-clean-100"))
    reference_words = set(" ".join(corpus.references).split())
    other_words = set(read_words_of_subset(data, "test-clean")) - reference_words
    targets = sorted(word for word in reference_words if counts[word] <= MAX_RARE_WORD_COUNT)
    distractors = sorted(word for word in other_words if counts[word] <= MAX_RARE_WORD_COUNT)
    return targets + random.Random(0).sample(distractors, HOTWORD_COUNT - len(targets))


def make_hotword_metrics(
    corpus: Corpus, hotwords: set[str]
) -> dict[str, Callable[[list[str]], float]]:
    """Return the recall of `hotwords`, and the WER of other words, which has all insertions."""

    def compute_error_rate(hypotheses: list[str], on_hotwords: bool) -> float:
        pairs = [
            (expected, actual)
            for reference, hypothesis in zip(corpus.references, hypotheses, strict=True)
            for expected, actual in align_words(reference.split(), hypothesis.upper().split())
            if (expected in hotwords) == on_hotwords
        ]
        error_count = sum(expected != actual for expected, actual in pairs)
        return 100 * error_count / sum(expected != "" for expected, _ in pairs)

    return {
        "Recall": lambda hypotheses: 100 - compute_error_rate(hypotheses, on_hotwords=True),
        "WER of other words": lambda hypotheses: compute_error_rate(hypotheses, on_hotwords=False),
    }


def measure_hotword_recall(data: Path) -> None:
    for model in "wav2vec2", "parakeet":
        corpus = load_corpus(data, model, "test-other")
        hotwords = select_hotwords(data, corpus)
        baseline = build_pyctcdecode_decoder(data, model, **PYCTCDECODE_WEIGHTS[model])
        biasing = {"hotwords": hotwords, "hotword_weight": BASELINE_HOTWORD_WEIGHT}
        cases = {
            "ctc-beam-decoder": make_pyctcdecode_case(baseline, corpus, beam_width=20),
            "ctc-beam-decoder, hotwords": make_pyctcdecode_case(
                baseline, corpus, beam_width=20, **biasing
            ),
        }
        for name, use_lexicon in ("open vocabulary", False), ("lexicon", True):
            decoder = build_tuned_decoder(data, model, use_lexicon)
            cases[f"fltop, {name}"] = make_decoder_case(decoder, corpus)
            cases[f"fltop, {name}, hotwords"] = make_decoder_case(
                decoder, corpus, hotwords=hotwords
            )
        run_benchmark(model, corpus, cases, make_hotword_metrics(corpus, set(hotwords)))


def evaluate_words(decoder: fltop.Decoder, tokens: Tokens, corpus: Corpus) -> list[str]:
    """Return table cells: times equal to `forced_align`'s, and the confidence's AUC and means."""
    times_match = []
    correct_confidences: list[float] = []
    incorrect_confidences: list[float] = []
    for emissions, reference in zip(*corpus, strict=True):
        [best] = decoder.decode(emissions)
        batch, targets = torch.from_numpy(emissions)[None], torch.tensor([best.tokens])
        path = forced_align(batch, targets, blank=tokens.blank)[0][0].tolist()
        spans = find_word_spans(find_token_runs(path, tokens.blank), tokens.texts)
        pairs = align_words(reference.split(), best.text.upper().split())
        is_correct = [expected == actual for expected, actual in pairs if actual]
        for word, span, correct in zip(best.words, spans, is_correct, strict=True):
            times_match.append((word.start, word.end) == span)
            (correct_confidences if correct else incorrect_confidences).append(word.confidence)
    pair_count = len(correct_confidences) * len(incorrect_confidences)
    auc = mannwhitneyu(correct_confidences, incorrect_confidences).statistic / pair_count
    means = f"{np.mean(correct_confidences):.2f}, {np.mean(incorrect_confidences):.2f}"
    return [f"{sum(times_match):,} of {len(times_match):,}", f"{auc:.3f}", means]


def measure_word_alignment(data: Path) -> None:
    rows = []
    for model in "wav2vec2", "parakeet":
        corpus = load_corpus(data, model, "test-other")
        tokens_path = data / model / "tokens.txt"
        decoders = {
            "No LM": fltop.Decoder(tokens_path),
            "Open vocabulary": build_tuned_decoder(data, model),
            "Lexicon": build_tuned_decoder(data, model, use_lexicon=True),
        }
        for name, decoder in decoders.items():
            rows.append([model, name, *evaluate_words(decoder, load_tokens(tokens_path), corpus)])
    header = ["Model", "Search", "Times equal to forced_align's", "AUC", "Mean: correct, incorrect"]
    print_table("Word times and confidence", header, rows)


def run_pruning_study(data: Path) -> None:
    study_model(data, "wav2vec2", "32 letters")
    study_model(data, "parakeet", "1,025 word pieces")


def study_model(data: Path, model: str, description: str) -> None:
    """Print the analyses of `model`, and plot them under a title that includes `description`."""
    corpus = load_corpus(data, model, "test-other")
    decoder = fltop.Decoder(**get_model_files(data, model), **PAPER_OPTIONS)
    analyses = study(DevSet(*corpus, threads=1), decoder)
    figure = plot.draw_study(analyses, f"{model}, {description}")
    figure.savefig(ROOT / f"docs/study-{model}.png", dpi=80)

    print(f"\n{model}, {corpus.frame_count:,} frames")
    coverage = 100 * analyses.rank_counts.cumsum() / corpus.frame_count
    rank_rows = [
        [rank, f"{coverage[rank - 1]:.3f}", f"{analyses.mean_probabilities[rank - 1]:.2g}"]
        for rank in (1, 2, 3, 4, 8)
    ]
    print_table("Token ranks", ["Rank", "Cumulative frames, %", "Mean probability"], rank_rows)
    beam_rows = [[name, f"{counts.mean():.0f}"] for name, counts in analyses.hypotheses.items()]
    print_table("Hypotheses per frame", ["Pruning", "Mean"], beam_rows)
    sweep_rows = [
        [*trial.options.values(), f"{trial.wer:.2f}", f"{trial.microseconds:.3g}"]
        for trial in analyses.by_top_n + analyses.by_threshold
    ]
    print_table("Sweeps", ["N", "R", "WER", "µs/frame"], sweep_rows)
