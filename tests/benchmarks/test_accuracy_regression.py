"""A seeded sample of the accuracy regression table."""

import random

import pytest

from benchmarks.accuracy_regression import CHINESE, UNPRUNED, measure_accuracy, sample_corpus


@pytest.mark.parametrize(
    ("model", "search", "utterance_count"),
    [
        ("wav2vec2", "small lexicon", 80),
        ("wav2vec2", "open vocabulary", 40),
        ("parakeet", "small lexicon", 15),
        ("weak", "large lexicon", 25),
        ("weak", "open vocabulary", 25),
    ],
)
def test_default_search_matches_unpruned_error_rate_and_dropped_words(
    data, model, search, utterance_count
):
    corpus = sample_corpus(data, model, utterance_count)
    default = measure_accuracy(data, model, search, corpus)
    unpruned = measure_accuracy(data, model, search, corpus, **UNPRUNED)
    assert default.error_rate <= max(unpruned.error_rate + 0.1, unpruned.error_rate * 1.015)
    assert default.dropped_word_count <= unpruned.dropped_word_count


def test_strict_pruning_drops_words_with_small_lexicon(data):
    corpus = sample_corpus(data, "wav2vec2", 80)
    actual = measure_accuracy(data, "wav2vec2", "small lexicon", corpus, strict_pruning=True)
    assert actual.dropped_word_count > 0


def test_word_lm_lowers_chinese_cer_as_much_without_lexicon_as_with_one(data):
    corpus = sample_corpus(data, CHINESE)
    without_lm, open_vocabulary, with_lexicon = (
        measure_accuracy(data, CHINESE, search, corpus).error_rate
        for search in ("no LM", "open vocabulary", "large lexicon")
    )
    assert without_lm == pytest.approx(5.55, abs=0.01)
    assert open_vocabulary <= with_lexicon < without_lm - 0.5


@pytest.mark.parametrize("search", ["no LM", "open vocabulary"])
def test_distractor_hotwords_barely_raise_wer(data, search):
    corpus = sample_corpus(data, "wav2vec2")
    vocabulary = set(filter(str.isalpha, (data / "text/train-clean-100.txt").read_text().split()))
    distractors = sorted(vocabulary - set(" ".join(corpus.references).split()))
    hotwords = random.Random(0).sample(distractors, 1000)
    biased = measure_accuracy(data, "wav2vec2", search, corpus, hotwords=hotwords)
    unbiased = measure_accuracy(data, "wav2vec2", search, corpus)
    assert biased.error_rate <= unbiased.error_rate + 0.3
