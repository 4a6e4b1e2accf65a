"""`fltop vocab-size` against one sentencepiece training per size, and against the two papers."""

import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sentencepiece

from benchmarks.common import print_table, time_call
from fltop.calculus import (
    PAPER,
    BpeSweep,
    Corpus,
    Cost,
    Curve,
    Solution,
    UnigramSweep,
    Utterance,
    read_utterances,
    recommend,
    solve,
    spread,
)
from fltop.calculus.unigram import get_default_cache_directory

TEXT_PATH = "text/train-clean-100.txt"
MAX_SIZE = 5000
SAMPLED_BPE_SIZES = (500, 1500, 2500, 3500, 4500)  # The midpoints of five equal intervals.
UNIGRAM_SIZE_COUNT = 24  # Trained sizes, in geometric progression.
PUBLISHED_WEIGHTS = (0, 0.39, 0.61)
PUBLISHED_MODEL_SIZES = (61, 300)  # Paper 2 trains a recogniser with each of these.
CORPUS_FRACTIONS = (0.01, 0.03, 0.1, 0.3, 1)


def time_sentencepiece(texts: list[str], vocab_size: int) -> tuple[float, float]:
    """Return the seconds to train a BPE model on `texts`, and to encode them and count tokens."""
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text.txt")
        text_path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
        start = time.perf_counter()
        sentencepiece.SentencePieceTrainer.train(
            input=text_path,
            model_prefix=text_path.with_suffix(""),
            model_type="bpe",
            vocab_size=vocab_size,
            character_coverage=1.0,
            minloglevel=2,
        )
        training_end = time.perf_counter()
        model = sentencepiece.SentencePieceProcessor(str(text_path.with_suffix(".model")))
        np.bincount(np.fromiter(itertools.chain.from_iterable(model.encode(texts)), np.int32))
        return training_end - start, time.perf_counter() - training_end


def time_bpe_sweep(data: Path) -> None:
    command = [sys.executable, "-m", "fltop", "vocab-size", "--json", data / TEXT_PATH]
    runs = [time_call(lambda: subprocess.check_output(command)) for _ in range(5)]
    seconds, output = statistics.median_low(runs)
    size_count = len(json.loads(output)["curve"]["size"])
    texts = [utterance.text for utterance in read_utterances(data / TEXT_PATH)]
    durations = [time_sentencepiece(texts, vocab_size) for vocab_size in SAMPLED_BPE_SIZES]
    training_seconds, encoding_seconds = np.mean(durations, axis=0)
    seconds_per_size = {
        "sentencepiece, training and encoding": training_seconds + encoding_seconds,
        "sentencepiece, training only": training_seconds,
    }
    print(f"`fltop vocab-size` measures {size_count:,} sizes in {seconds:.2f} s.")
    rows = [
        [name, f"{duration:.2f}", f"{duration * size_count / seconds:,.0f}x"]
        for name, duration in seconds_per_size.items()
    ]
    print_table("One BPE model per size", ["Baseline", "Seconds per size", "Speed-up"], rows)


def interpolate_curve(curve: Curve) -> Curve:
    """Interpolate `curve` on log-log axes, so that every size has the same weight in a fit."""
    sizes = np.arange(curve.sizes[0], curve.sizes[-1] + 1)
    delta, theta = (
        np.exp(np.interp(np.log(sizes), np.log(curve.sizes), np.log(values)))
        for values in (curve.delta, curve.theta)
    )
    return Curve(sizes, delta, theta)


def format_optimum(solution: Solution) -> str:
    optimum = solution.find_optimum()
    return "no interior minimum" if optimum is None else f"{optimum:.0f}"


def compare_with_published(
    corpus: Corpus, sweep: UnigramSweep
) -> Iterator[tuple[str, str, object]]:
    """Yield rows of a label, the published value if there is one, and the reproduced value."""
    unigram = interpolate_curve(sweep.curve)
    bpe = BpeSweep(corpus, PAPER, MAX_SIZE).curve
    full_range = (0, MAX_SIZE)
    paper1, paper2 = Cost.from_corpus(corpus, "paper1"), Cost.from_corpus(corpus, "paper2")
    weighted_paper2 = Cost.from_corpus(corpus, "paper2", PUBLISHED_WEIGHTS)

    for form, published in [("quadratic", "0.73"), ("poly-exp", "0.99")]:
        fit = solve(unigram, paper2, form, full_range).theta
        yield f"R² of Θ, {form}", published, f"{fit.r_squared:.3f}"
    yield "Paper 1, BPE: measured minimum", "70", bpe.sizes[np.argmin(paper1.evaluate_curve(bpe))]
    label = "Paper 1, unigram, poly-exp near the minimum: n\\*"
    yield label, "", format_optimum(solve(unigram, paper1))
    for max_size, published in [(MAX_SIZE, "382"), (1000, ""), (500, "")]:
        label = f"Paper 2, quadratic, weights {PUBLISHED_WEIGHTS}: n\\* on n ≤ {max_size}"
        solution = solve(unigram, weighted_paper2, "quadratic", (0, max_size))
        yield label, published, format_optimum(solution)
    label = "Paper 2, poly-exp, equal weights: n\\*"
    yield label, "", format_optimum(solve(unigram, paper2, window=full_range))
    for name, cost, window, published in [
        ("Paper 2, poly-exp", paper2, full_range, "57-61"),
        ("Paper 1, poly-exp near the minimum", paper1, None, ""),
    ]:
        low, _, high = spread(unigram, cost, window=window).percentiles.values()
        yield f"{name}, random weights: the middle 90% of n\\*", published, f"{low}-{high}"

    sweep.measure_sizes(
        PUBLISHED_MODEL_SIZES
    )  # Last, so that these sizes do not bias the fits above.
    costs = paper1.evaluate_curve(sweep.curve)
    for size in PUBLISHED_MODEL_SIZES:
        excess = costs[sweep.curve.find_nearest_index(size)] / costs.min() - 1
        yield f"Paper 1's cost at {size}, above the measured minimum", "", f"{excess:.1%}"


def sweep_corpus_size(utterances: list[Utterance]) -> Iterator[list[str]]:
    for fraction in CORPUS_FRACTIONS:
        count = round(fraction * len(utterances))
        results = [recommend(random.Random(seed).sample(utterances, count)) for seed in range(3)]
        sizes = ", ".join(str(advice.size) for advice in results)
        yield [f"{fraction:.0%}", f"{results[0].corpus.num_words:,}", sizes]


def reproduce_papers(data: Path) -> None:
    utterances = list(read_utterances(data / TEXT_PATH))
    corpus = Corpus.from_utterances(utterances, keep_sentences=True, keep_repeats=True)
    sweep = UnigramSweep(corpus, PAPER, cache=get_default_cache_directory(), progress=True)
    sweep.measure_sizes(np.geomspace(sweep.min_size, MAX_SIZE, UNIGRAM_SIZE_COUNT))
    header = ["Quantity", "Published", "Reproduced"]
    print_table("The papers' settings", header, compare_with_published(corpus, sweep))
    header = ["Fraction of the transcripts", "Words", "BPE size, three samples"]
    print_table("Corpus size", header, sweep_corpus_size(utterances))
