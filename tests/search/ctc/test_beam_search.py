"""The compiled CTC search, compared with `reference.py` on small random problems."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.search import beam
from fltop.search.ctc import lm_state
from problems import SEARCHES, TOKENS, WordProblem
from reference import BackoffLM, ReferenceSearch

SEEDS = st.integers(0, 2**32)
PRUNING = st.sampled_from([(None, 0), (2, 0), (None, 0.1), (3, 0.02)])
KINDS = ["letters", "pieces", "no lexicon"]


class Problem:
    def __init__(
        self,
        seed,
        kind,
        log_add,
        scratch_directory,
        order=None,
        lm_weights=(0, 0.6, 2, -0.3),
        has_unknown_words=False,
    ):
        self.rng = rng = np.random.default_rng(seed)
        names = {"letters": "- | a b", "pieces": "- ▁a ▁b c", "no lexicon": "- x y z"}[kind].split()
        self.names = names = rng.permutation(names).tolist()
        weights = {"lm_weight": rng.choice(lm_weights), "log_add": log_add}
        weights |= {"word_score": rng.normal(), "sil_score": rng.normal()}
        self.lexicon = None if kind == "no lexicon" else self.make_random_lexicon(kind)
        words = list(self.lexicon or "xyz")
        lm = BackoffLM(rng, words[:-1], order or rng.integers(1, 5))
        lexicon = self.lexicon
        if has_unknown_words:
            weights["unk_score"] = rng.normal()
            lexicon = lexicon | {"<unk>": self.list_unknown_spellings(kind)}
        self.options = {
            "lm": lm.write(scratch_directory / "lm.arpa"),
            "lexicon": self.lexicon,
            **weights,
        }
        ids = lexicon and {
            word: [[names.index(name) for name in spelling] for spelling in spellings]
            for word, spellings in lexicon.items()
        }
        self.reference = ReferenceSearch(
            len(names),
            names.index("-"),
            names.index("|") if "|" in names else None,
            ids,
            lambda words, is_complete: lm(self.get_word_names(words), is_complete),
            **weights,
        )

    def make_random_lexicon(self, kind):
        def draw_spelling():
            if kind == "letters":
                return [*self.rng.choice(["a", "b"], self.rng.integers(1, 4)).tolist(), "|"]
            return [str(self.rng.choice(["▁a", "▁b"])), *["c"] * self.rng.integers(3)]

        return {
            f"w{n}": [draw_spelling() for _ in range(self.rng.integers(1, 3))] for n in range(5)
        }

    def list_unknown_spellings(self, kind):
        if kind == "letters":
            spellings = [[*s, "|"] for n in range(1, 6) for s in itertools.product("ab", repeat=n)]
        else:
            spellings = [[first, *"c" * n] for first in ("▁a", "▁b") for n in range(5)]
        return [
            s
            for s in spellings
            if not any(s in word_spellings for word_spellings in self.lexicon.values())
        ]

    def get_word_names(self, words):
        return list(words) if self.lexicon else [self.names[token] for token in words]

    def make_emissions(self, length):
        return self.rng.normal(0, 2, (length, len(self.names))).astype(np.float32)

    def make_decoder(self, pruning, **options):
        defaults = {
            "top_n": pruning[0],
            "relative_threshold": pruning[1],
            "beam_threshold": math.inf,
        }
        options = self.options | defaults | options
        return fltop.Decoder(self.names, blank="-", strict_pruning=True, **options)

    def assert_nbest_matches(self, actual, expected, nbest):
        scores_by_text = {
            (" " if self.lexicon else "").join(self.get_word_names(w)): s
            for w, s in expected.items()
        }
        assert_nbest_matches(actual, scores_by_text, nbest)


def assert_nbest_matches(actual, scores_by_text, nbest):
    scores = [hypothesis.score for hypothesis in actual]
    assert scores == pytest.approx(sorted(scores_by_text.values(), reverse=True)[:nbest], abs=1e-3)
    assert scores == pytest.approx(
        [scores_by_text[hypothesis.text] for hypothesis in actual], abs=1e-3
    )
    assert len({hypothesis.text for hypothesis in actual}) == len(actual)


@pytest.mark.parametrize("log_add", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(seed=SEEDS, pruning=PRUNING, length=st.integers(0, 6), nbest=st.sampled_from([1, 10]))
def test_decode_with_wide_beam_matches_brute_force(
    scratch_directory, kind, log_add, seed, pruning, length, nbest
):
    problem = Problem(seed, kind, log_add, scratch_directory)
    emissions = problem.make_emissions(length)
    actual = problem.make_decoder(pruning, beam_size=100_000, nbest=nbest).decode(emissions)
    expected = problem.reference.run_brute_force(emissions, *pruning)
    problem.assert_nbest_matches(actual, expected, nbest)


@pytest.mark.parametrize("log_add", [False, True])
@pytest.mark.parametrize("kind", ["letters", "pieces"])
@settings(max_examples=30)
@given(seed=SEEDS, length=st.integers(0, 5))
def test_decode_scores_all_other_spellings_as_unknown_word(
    scratch_directory, kind, log_add, seed, length
):
    problem = Problem(seed, kind, log_add, scratch_directory, has_unknown_words=True)
    emissions = problem.make_emissions(length)
    actual = problem.make_decoder((None, 0), beam_size=100_000, nbest=10).decode(emissions)
    problem.assert_nbest_matches(actual, problem.reference.run_brute_force(emissions), 10)


@pytest.mark.parametrize("log_add", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(seed=SEEDS, beam_size=st.integers(1, 30))
def test_decode_with_small_beam_size_matches_reference(
    scratch_directory, kind, log_add, seed, beam_size
):
    # A bigram's state is the last word. With an LM weight of 0, homophones would tie.
    problem = Problem(seed, kind, log_add, scratch_directory, order=2, lm_weights=[0.7])
    emissions, get_lm_state = (
        problem.make_emissions(25),
        tuple if log_add else lambda words: words[-1:],
    )
    expected = problem.reference.run_beam_search(
        emissions, beam_size, math.inf, (3, 0), get_lm_state
    )
    actual = problem.make_decoder((3, 0), beam_size=beam_size).decode(emissions)
    assert actual[0].score == pytest.approx(max(expected.values()), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(seed=SEEDS, beam_size=st.sampled_from([3, 1000]), threshold=st.floats(0.1, 8))
def test_decode_with_beam_threshold_matches_reference(
    scratch_directory, kind, seed, beam_size, threshold
):
    problem = Problem(seed, kind, False, scratch_directory, order=2, lm_weights=[0.7])
    emissions = problem.make_emissions(10)
    expected = problem.reference.run_beam_search(
        emissions, beam_size, threshold, (3, 0), lambda w: w[-1:]
    )
    actual = problem.make_decoder((3, 0), beam_size=beam_size, beam_threshold=threshold).decode(
        emissions
    )
    assert actual[0].score == pytest.approx(max(expected.values()), abs=1e-3)


@pytest.mark.parametrize("log_add", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(seed=SEEDS, nbest=st.sampled_from([1, 5]))
def test_decode_batch_is_unchanged_by_buffer_growth(scratch_directory, kind, log_add, seed, nbest):
    problem = Problem(seed, kind, log_add, scratch_directory)
    batch = [problem.make_emissions(length) for length in (300, 0, 40)]
    expected = problem.make_decoder((None, 0), nbest=nbest).decode_batch(batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(beam, "_INITIAL_CANDIDATES", 2)
        patch.setattr(beam, "_INITIAL_BACKPOINTERS", 4)
        patch.setattr(lm_state, "_INITIAL_LM_STATES", 4)
        assert problem.make_decoder((None, 0), nbest=nbest).decode_batch(batch) == expected


@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=40)
@given(seed=SEEDS, pruning=PRUNING, log_add=st.booleans(), nbest=st.sampled_from([1, 10]))
def test_decode_with_open_vocabulary_matches_brute_force(
    scratch_directory, tokens, seed, pruning, log_add, nbest
):
    problem = WordProblem(seed, tokens, "open", scratch_directory, log_add)
    emissions = problem.make_emissions(seed % (7 if tokens == "letters" else 5))
    decoder = problem.make_exhaustive_decoder(
        top_n=pruning[0], relative_threshold=pruning[1], nbest=nbest
    )
    assert_nbest_matches(
        decoder.decode(emissions), problem.run_brute_force(emissions, *pruning), nbest
    )


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=30)
@given(seed=SEEDS, log_add=st.booleans(), nbest=st.sampled_from([1, 10]))
def test_decode_with_hotwords_matches_brute_force(
    scratch_directory, tokens, search, seed, log_add, nbest
):
    problem = WordProblem(seed, tokens, search, scratch_directory, log_add, has_hotwords=True)
    emissions = problem.make_emissions(5 if tokens == "letters" else 4)
    actual = problem.make_exhaustive_decoder(nbest=nbest).decode(emissions)
    assert_nbest_matches(actual, problem.run_brute_force(emissions), nbest)
    assert all(
        [word.text for word in hypothesis.words] == hypothesis.text.split() for hypothesis in actual
    )


@settings(max_examples=20)
@given(seed=SEEDS)
def test_decode_finds_every_word_in_trie_with_over_64_tokens(seed):
    rng = np.random.default_rng(seed)
    names = ["<blk>", *(f"t{index}" for index in range(1, 300))]
    spellings = {(7, *rng.integers(8, 300, 2).tolist()) for _ in range(400)}
    lexicon = {str(spelling): [[names[token] for token in spelling]] for spelling in spellings}
    frame_tokens = [[*spelling[:2], 0, spelling[2]] for spelling in spellings]
    actual = fltop.Decoder(names, lexicon=lexicon).decode_batch((np.eye(300) - 1)[frame_tokens] * 9)
    assert [hypotheses[0].text for hypotheses in actual] == list(lexicon)
