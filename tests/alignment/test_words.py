"""Word times and confidence."""

import copy
import dataclasses
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from torchaudio.functional import forced_align

import fltop
from fltop.evaluation.wer import align_words
from fltop.vocabulary.token_formats import load_tokens
from reference import find_token_runs, find_word_spans, make_peaked_emissions

LETTERS = ["-", "|", "a", "b"]
LEXICON = {"AB": [["a", "b", "|"]], "B": [["b", "|"]], "AA": [["a", "a", "|"]]}


def get_word_times(hypothesis):
    return [(word.text, word.start, word.end) for word in hypothesis.words]


@pytest.fixture(scope="module", params=["wav2vec2", "parakeet"])
def speech(request, data, utterances):
    model_directory, (batch, references) = (
        data / request.param,
        utterances(request.param, "dev-other"),
    )
    files = (
        model_directory / "tokens.txt",
        data / "lm/3gram-pruned.arpa.gz",
        model_directory / "lexicon.txt",
    )
    decoder = fltop.Decoder(*files, lm_weight=0.5)
    return decoder, load_tokens(files[0]), batch, references


@pytest.mark.parametrize("lexicon", [None, LEXICON])
def test_word_times_include_skipped_blanks_and_exclude_separators(lexicon):
    labels = "- | a a - - - b b - | | " + "- " * 100 + "b b b"
    (hypothesis,) = fltop.Decoder(LETTERS, lexicon=lexicon).decode(
        make_peaked_emissions(LETTERS, labels, 0.9999)
    )
    first, second = hypothesis.text.split()
    assert get_word_times(hypothesis) == [(first, 2, 9), (second, 112, 115)]


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ("<b> ▁ ▁a c", "▁a c c <b> ▁ c ▁a", [("ac", 0, 3), ("c", 5, 6), ("a", 6, 7)]),
        ("<b> ▁of▁the m", "▁of▁the m", [("of", 0, 1), ("them", 0, 2)]),
        (
            "<b> 你 好 ▁ok",
            "你 好 好 ▁ok 你",
            [("你", 0, 1), ("好", 1, 3), ("ok", 3, 4), ("你", 4, 5)],
        ),
        ("<b> AH K", "K AH AH <b>", [("K", 0, 1), ("AH", 1, 3)]),
        ("<b> | a", "<b> | <b>", []),
    ],
)
def test_decode_splits_words_by_token_scheme_without_a_lexicon(names, labels, expected):
    assert (
        get_word_times(
            fltop.Decoder(names.split()).decode(make_peaked_emissions(names.split(), labels))[0]
        )
        == expected
    )


@given(seed=st.integers(0, 2**32), length=st.integers(0, 5), has_lexicon=st.booleans())
def test_word_times_match_the_brute_force_alignment(seed, length, has_lexicon):
    emissions = np.random.default_rng(seed).normal(0, 2, (length, 4)).astype(np.float32)
    best = {}
    paths = itertools.product(range(4), repeat=length)
    for path in sorted(paths, key=lambda path: emissions[range(length), path].sum()):
        runs = find_token_runs(path, blank=0)
        best[tuple(token for token, _, _ in runs)] = find_word_spans(runs, "- ab")
    options = {"lexicon": LEXICON if has_lexicon else None, "relative_threshold": 0, "nbest": 5}
    for hypothesis in fltop.Decoder(LETTERS, **options).decode(emissions):
        assert [word.text for word in hypothesis.words] == hypothesis.text.split()
        assert [(word.start, word.end) for word in hypothesis.words] == best[
            tuple(hypothesis.tokens)
        ]
        assert all(0 <= word.confidence <= 1 for word in hypothesis.words)


def test_word_times_match_torchaudio_forced_align(speech):
    decoder, tokens, batch, _ = speech
    actual, expected = [], []
    for emissions, (hypothesis,) in zip(batch, decoder.decode_batch(batch), strict=True):
        arguments = torch.from_numpy(emissions)[None], torch.tensor([hypothesis.tokens])
        path = forced_align(*arguments, blank=tokens.blank)[0][0].tolist()
        expected += find_word_spans(find_token_runs(path, tokens.blank), tokens.texts)
        actual += [(word.start, word.end) for word in hypothesis.words]
    assert np.mean(np.equal(actual, expected)) > 0.998


def test_confidence_ranks_correct_words_above_errors(speech):
    decoder, _, batch, references = speech
    correct, incorrect = [], []
    for reference, (hypothesis,) in zip(references, decoder.decode_batch(batch), strict=True):
        pairs = align_words(reference.split(), hypothesis.text.split())
        for word, (reference_word, _) in zip(
            hypothesis.words, (pair for pair in pairs if pair[1]), strict=True
        ):
            (correct if word.text == reference_word else incorrect).append(word.confidence)
    assert mannwhitneyu(correct, incorrect).statistic / len(correct) / len(incorrect) > 0.9


def test_confidence_is_the_same_for_logits(speech):
    decoder, _, (emissions, *_), _ = speech
    shifts = np.random.default_rng(0).integers(-30, 30, (len(emissions), 1))
    expected, actual = (
        decoder.decode(scores)[0].words for scores in (emissions, emissions + shifts)
    )
    assert [word.confidence for word in actual] == pytest.approx(
        [word.confidence for word in expected], abs=1e-4
    )


@pytest.mark.parametrize(
    ("last_frame", "confidence"),
    [
        ([0, 0, 0.75, 0.25], 0.75),  # A substitution.
        ([0.4, 0, 0.6, 0], 0.6),  # A deletion.
        ([0, 0, 1, 0], 1),
    ],
)
def test_confidence_is_the_probability_against_the_best_other_spelling(last_frame, confidence):
    with np.errstate(divide="ignore"):
        # Whether the first letter takes one frame or two does not affect the confidence.
        emissions = np.log([[0, 0, 0, 1], [0.5, 0, 0, 0.5], [1, 0, 0, 0], last_frame])
    (word,) = fltop.Decoder(LETTERS).decode(emissions)[0].words
    assert (word.text, word.confidence) == ("ba", pytest.approx(confidence))


def test_hypothesis_is_a_value_that_does_not_reference_its_emissions():
    decoder, emissions = fltop.Decoder(LETTERS), make_peaked_emissions(LETTERS, "a | b b")
    expected = fltop.Hypothesis(**get_compared_fields(decoder.decode(emissions)[0]))
    results = [decoder.decode(emissions)[0] for _ in range(4)]
    emissions[:], emissions_reference = 0, weakref.ref(emissions)
    del emissions
    gc.collect()
    assert emissions_reference() is None
    assert pickle.loads(pickle.dumps(results[0])) == copy.deepcopy(results[1]) == expected
    assert dataclasses.asdict(results[2])["words"][1]["end"] == 4
    assert results[3] != dataclasses.replace(expected, words=[])
    assert not hasattr(results[3], "wrods")


def get_compared_fields(hypothesis):
    return {name: getattr(hypothesis, name) for name in ("text", "tokens", "score", "words")}
