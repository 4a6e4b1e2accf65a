import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from fltop.evaluation import wer
from fltop.evaluation.wer import (
    GAP,
    ErrorAnalysis,
    align_words,
    count_utterance_errors,
    format_alignment,
    split_words,
)

WORDS = st.lists(st.sampled_from(["a", "b", "ab", "ba", "é"]), max_size=12)


@pytest.mark.peer
@given(WORDS.filter(len), WORDS)
def test_count_utterance_errors_matches_kaldialign(reference, hypothesis):
    import kaldialign

    errors = count_utterance_errors(" ".join(reference), " ".join(hypothesis)).errors
    assert errors == kaldialign.edit_distance(reference, hypothesis)["total"]


@given(WORDS, WORDS)
def test_align_words_preserves_both_texts_and_matches_the_error_counts(reference, hypothesis):
    alignment = align_words(reference, hypothesis)
    counts = count_utterance_errors(" ".join(reference), " ".join(hypothesis))
    reference_side, hypothesis_side = ([pair[side] for pair in alignment] for side in (0, 1))
    assert list(filter(None, reference_side)) == reference
    assert list(filter(None, hypothesis_side)) == hypothesis
    assert reference_side.count(GAP) == counts.insertions
    assert hypothesis_side.count(GAP) == counts.deletions
    assert sum(pair[0] != pair[1] for pair in alignment) == counts.errors


@given(st.integers(0, 2**32), st.sampled_from([2, 30]), st.sampled_from([0, 0.1, 0.5]))
def test_alignment_in_windows_is_minimal(seed, vocab_size, error_rate):
    rng, words = random.Random(seed), list(map(str, range(vocab_size)))
    reference, hypothesis = rng.choices(words, k=rng.randint(1, 300)), []
    for word in reference:
        is_error = rng.random() < error_rate
        hypothesis += rng.choices(words, k=rng.randint(0, 2)) if is_error else [word]
    start = rng.randint(0, len(hypothesis))
    hypothesis[start : start + rng.choice([0, 80])] = rng.choices(words, k=rng.choice([0, 80]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wer, "_MAX_UNWINDOWED_LENGTH", 0)
        patch.setattr(wer, "_MIN_SEGMENT_WORDS", 24)
        alignment = align_words(reference, hypothesis)
    assert [word for word, _ in alignment if word] == reference
    assert [word for _, word in alignment if word] == hypothesis
    assert sum(a != b for a, b in alignment) == Levenshtein.distance(reference, hypothesis)


def test_format_alignment_groups_consecutive_errors():
    alignment = align_words("go the cat sat on it".split(), "the bat mat on it now".split())  # noqa: SIM905
    assert format_alignment(alignment) == "(go->*) the (cat sat->bat mat) on it (*->now)"


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        (unicodedata.normalize("NFD", "Café 한국"), "café 한국"),
        ("STRASSE ΟΔΟΣ", "straße οδος"),
        ("don\u2019t", "DON'T"),
        ("İSTANBUL", "istanbul"),
    ],
)
def test_error_analysis_ignores_case_unicode_form_and_apostrophe_variants(reference, hypothesis):
    analysis = ErrorAnalysis({"1": reference}, {"1": hypothesis})
    assert analysis.word_errors.errors == analysis.character_errors.errors == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Well-known," he said... ¿Qué?', "well known he said qué"),
        ("'Don\u2019t' pay 3.50, or 1,000.", "don't pay 3.50 or 1,000"),
        ("नमस्ते। 你好。再见 <unk>", "नमस्ते 你好 再见 <unk>"),
    ],
)
def test_split_words_removes_punctuation_except_inside_words(text, expected):
    assert split_words(text, keep_punctuation=False) == [expected.split()]


def test_cer_counts_spaces_except_inside_chinese():
    assert ErrorAnalysis({"1": "ab cd"}, {"1": "abcd"}).character_errors.percent == 20
    assert ErrorAnalysis({"1": "今天很好"}, {"1": "今天 很 坏"}).character_errors.percent == 25


@pytest.mark.parametrize(("letters", "space"), [("abcdefgh", " "), ("今天很好你我他们", "")])
def test_error_rates_of_a_long_utterance_match_the_unsplit_distances(letters, space):
    rng = random.Random(0)
    words = ["".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(300)]
    reference = rng.choices(words, k=4500)
    hypothesis = [
        new_word
        for word in reference
        for new_word in ([word] if rng.random() < 0.8 else rng.choices(words, k=rng.randint(0, 2)))
    ]
    analysis = ErrorAnalysis({"1": " ".join(reference)}, {"1": " ".join(hypothesis)})
    texts = space.join(reference), space.join(hypothesis)
    assert analysis.word_errors.errors == Levenshtein.distance(reference, hypothesis)
    assert analysis.character_errors.errors == Levenshtein.distance(*texts)
    assert analysis.character_errors.reference_length == len(texts[0])
