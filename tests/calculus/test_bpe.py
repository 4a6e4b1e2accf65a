"""`BpeSweep`, which trains once, against one training per size."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.calculus import PAPER, BpeSweep, Corpus, TrainerOptions, Utterance, read_utterances


def make_corpus(texts):
    return Corpus.from_utterances(map(Utterance, texts))


def get_delta_and_theta(curve, size):
    i = curve.sizes.tolist().index(size)
    return curve.delta[i], curve.theta[i]


@pytest.mark.parametrize("size", [31, 32, 71, 500, 5000])
def test_sweep_matches_sentencepiece_with_icefall_options(dev_clean, reference, size):
    texts, curve = dev_clean
    assert get_delta_and_theta(curve, size) == reference.compute_delta_and_theta(
        reference.train_model(texts, "bpe", size), texts
    )


@pytest.fixture(scope="module")
def dev_clean(data):
    texts = sorted({text for text, _ in read_utterances(data / "text" / "dev-clean.txt")})
    return texts, BpeSweep(make_corpus(texts)).curve


def test_sweep_matches_recorded_values_on_train_clean_100(train_clean_100):
    curve = BpeSweep(
        Corpus.from_utterances(read_utterances(train_clean_100), keep_repeats=True), PAPER
    ).curve
    assert curve.sizes.tolist() == list(range(30, 5001))
    for size, delta, theta in [
        (30, 91.14, 5_298_210),
        (61, 35.50, 3_681_201),
        (70, 27.02, 3_455_429),
        (145, 33.60, 2_696_877),
        (300, 94.85, 2_213_663),
        (1000, 3445.19, 1_667_787),
        (5000, 34703.60, 1_230_377),
    ]:
        assert get_delta_and_theta(curve, size) == (pytest.approx(delta, abs=0.005), theta)


@settings(max_examples=8)
@given(
    letters=st.sampled_from(["AB", "ABC", "AAAB'", "aAé1-", "жщюяxy"]),
    coverage=st.sampled_from([1.0, 0.999]),
    seed=st.integers(0, 1000),
)
def test_sweep_matches_sentencepiece_on_small_alphabets_and_special_symbols(
    reference, letters, coverage, seed
):
    """Small alphabets produce runs, ties and repeats. `special_words` bypass the merges."""
    rng = random.Random(seed)
    special_words = ["<blk>", "A<sos/eos>B", "<unk>", "ﬁ", "QQ", "x\u00a0y", "e\u0301", "A\u2581B"]
    words = ["".join(rng.choices(letters, k=rng.randint(1, 13))) for _ in range(2500)]
    texts = [" ".join(rng.choices(words, k=15)) for _ in range(350)]
    texts += [
        f"{special_word} {word} {word}"
        for special_word, word in zip(special_words, words, strict=False)
    ]
    utterances = [Utterance(text, rng.randint(1, len(text)) / 10) for text in texts]
    options = TrainerOptions(character_coverage=coverage)
    sweep = BpeSweep(Corpus.from_utterances(utterances, frame_rate=10), options, 400)
    curve, rare_pieces = sweep.curve, sweep.characters.rare_pieces

    flags = {**vars(options), "user_defined_symbols": list(options.user_defined_symbols)}
    for i in (0, rng.randrange(1, 30), rng.randrange(len(curve.sizes))):
        model = reference.train_model(texts, "bpe", curve.sizes[i], flags)
        assert (curve.delta[i], curve.theta[i]) == reference.compute_delta_and_theta(
            model, texts, rare_pieces
        )
        assert curve.unalignable[i] == reference.compute_unalignable_fraction(model, utterances, 10)


def test_sweep_stops_at_the_largest_supported_size(texts, reference):
    curve = BpeSweep(make_corpus(texts), max_size=20_000).curve
    max_size = int(curve.sizes[-1])
    assert curve.theta[-1] == sum(len(text.split()) for text in texts)
    assert len(reference.train_model(texts, "bpe", max_size)) == max_size
    with pytest.raises(RuntimeError, match="too high"):
        reference.train_model(texts, "bpe", max_size + 1)


def test_sweep_counts_repeats_in_unalignable_but_not_in_theta(timed_utterances, reference):
    faster = [Utterance(text, round(duration / 1.1, 2)) for text, duration in timed_utterances]
    original, duplicated = (
        BpeSweep(Corpus.from_utterances(u, frame_rate=10), max_size=200)
        for u in (timed_utterances, timed_utterances + faster)
    )
    np.testing.assert_array_equal(original.curve.theta, duplicated.curve.theta)
    fraction = duplicated.curve.unalignable[duplicated.curve.find_nearest_index(40)]
    assert fraction == reference.compute_unalignable_fraction(
        duplicated.get_model(40), timed_utterances + faster, 10
    )
    assert fraction > original.curve.unalignable[original.curve.find_nearest_index(40)]


@pytest.mark.parametrize("max_size", [-1, 10, 50_001])
def test_sweep_rejects_out_of_range_max_size(texts, max_size):
    with pytest.raises(ValueError, match="largest size must be from"):
        BpeSweep(make_corpus(texts), max_size=max_size)
