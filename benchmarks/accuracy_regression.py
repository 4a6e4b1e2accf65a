"""The default search against the unpruned search, for every model. The tests rerun a sample."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fltop
from benchmarks.common import Corpus, load_corpus, print_table, read_words_of_subset
from fltop.evaluation.wer import count_errors, read_references, separate_unspaced_characters
from fltop.files.text import read_fields
from fltop.lm import load_lm

UNPRUNED = {"top_n": None, "relative_threshold": 0, "beam_size": 1000, "beam_threshold": 25}
SEARCHES = "no LM", "open vocabulary", "large lexicon", "small lexicon"
CHINESE = "chinese-ocr"
SUBSETS = {"wav2vec2": "test-other", "parakeet": "test-other", "weak": "dev-clean"}
WEIGHTS: dict[str, dict[str, Any]] = {
    "wav2vec2": {"word_score": 0.95},
    "parakeet": {"word_score": 0.95},
    "weak": {"lm_weight": 2.5, "word_score": 1.5},
    CHINESE: {},
}
SMALL_LEXICON_SIZE = 5000
MIN_DROPPED_WORD_LENGTH = 4  # In characters.

type Lexicon = dict[str, list[list[str]]]


class Accuracy(NamedTuple):
    error_rate: float  # WER in percent, or CER for Chinese.
    dropped_word_count: int  # Words of the result without an LM that no output word overlaps.
    microseconds_per_frame: float
    scores: np.ndarray  # Of each utterance's result.

    def format_cells(self) -> list[str]:
        microseconds = float(f"{self.microseconds_per_frame:.3g}")
        return [f"{self.error_rate:.2f}", str(self.dropped_word_count), f"{microseconds:,g}"]


def sample_corpus(data: Path, model: str, utterance_count: int | None = None) -> Corpus:
    """Return a seeded sample of `utterance_count` utterances of `model`; by default, all."""
    if model == CHINESE:
        references = read_references(data / model / "dev.txt")
        with np.load(data / model / "dev.npz") as archive:
            corpus = Corpus([archive[key] for key in references], list(references.values()))
    else:
        corpus = load_corpus(data, model, SUBSETS[model])
    indices = range(len(corpus.emissions))
    sample = random.Random(0).sample(indices, utterance_count or len(indices))
    return corpus.select_utterances(sample)


@cache
def build_decoder(data: Path, model: str, search: str) -> fltop.Decoder:
    """Build the decoder of `model` for `search`, which is one of `SEARCHES`."""
    tokens = data / model / ("tokens.json" if model == CHINESE else "tokens.txt")
    lm = data / (f"{model}/words-1gram.arpa.gz" if model == CHINESE else "lm/4gram.arpa.gz")
    if search == "no LM":
        return fltop.Decoder(tokens)
    if search == "open vocabulary":
        return fltop.Decoder(tokens, lm, **WEIGHTS[model])
    lexicon = _build_chinese_lexicon(data, lm) if model == CHINESE else _read_lexicon(data, model)
    if search == "small lexicon":
        lexicon = dict(list(lexicon.items())[:SMALL_LEXICON_SIZE])
    return fltop.Decoder(tokens, lm, lexicon, **WEIGHTS[model])


def _read_lexicon(data: Path, model: str) -> Lexicon:
    """Return the lexicon of `model`, by descending word frequency in train-clean-100."""
    counts = Counter(read_words_of_subset(data, "train-clean-100"))
    lexicon: Lexicon = {word: [] for word, _ in counts.most_common()}
    for word, *spelling in filter(None, read_fields(data / model / "lexicon.txt")):
        lexicon.setdefault(word, []).append(spelling)
    return {word: spellings for word, spellings in lexicon.items() if spellings}


def _build_chinese_lexicon(data: Path, lm_path: Path) -> Lexicon:
    """Return the LM's words that the tokens can spell, by descending unigram probability."""
    lm = load_lm(lm_path, None)
    tokens = set(build_decoder(data, CHINESE, "no LM").tokens)
    words = [word for word in lm.list_words() or () if tokens.issuperset(word) and word[0] != "<"]
    order = np.argsort(-lm.score_unigrams(lm.get_word_ids([*words, "<unk>"])[:-1]), kind="stable")
    return {words[index]: [list(words[index])] for index in order}


def count_dropped_words(result: fltop.Hypothesis, result_without_lm: fltop.Hypothesis) -> int:
    """Count the long words of `result_without_lm` that no word of `result` overlaps in time."""
    return sum(
        not any(other.start < word.end and word.start < other.end for other in result.words)
        for word in result_without_lm.words
        if len(word.text) >= MIN_DROPPED_WORD_LENGTH
    )


def measure_accuracy(
    data: Path, model: str, search: str, corpus: Corpus, **options: Any
) -> Accuracy:
    """Decode `corpus` with `build_decoder(data, model, search)`, overridden by `options`."""
    decoder = build_decoder(data, model, search).with_options(warn_if_empty=False, **options)
    decoder.decode(corpus.emissions[0][:10])  # Warm-up.
    start = time.process_time()
    results = [decoder.decode(emissions)[0] for emissions in corpus.emissions]
    microseconds = corpus.to_microseconds_per_frame(time.process_time() - start)
    nbests_without_lm = build_decoder(data, model, "no LM").decode_batch(corpus.emissions)
    dropped_word_count = sum(
        count_dropped_words(result, nbest[0])
        for result, nbest in zip(results, nbests_without_lm, strict=True)
    )
    hypotheses = (separate_unspaced_characters(result.text) for result in results)
    errors = count_errors(map(separate_unspaced_characters, corpus.references), hypotheses)
    scores = np.array([result.score for result in results])
    return Accuracy(errors.percent, dropped_word_count, microseconds, scores)


def _measure_rows(data: Path) -> Iterator[list[str]]:
    for model in WEIGHTS:
        corpus = sample_corpus(data, model)
        for search in SEARCHES:
            default = measure_accuracy(data, model, search, corpus)
            unpruned = measure_accuracy(data, model, search, corpus, **UNPRUNED)
            search_errors = f"{np.mean(default.scores < unpruned.scores - 0.01):.0%}"
            yield [model, search, search_errors, *default.format_cells(), *unpruned.format_cells()]


def compare_with_unpruned(data: Path) -> None:
    columns = ["Error rate", "Dropped words", "µs/frame"]
    header = [
        "Model",
        "Search",
        "Search errors",
        *columns,
        *(f"{column}, unpruned" for column in columns),
    ]
    print_table("The default search", header, _measure_rows(data))
