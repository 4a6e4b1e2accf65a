"""The compiled searches at their defaults, compared with `DefaultPolicy` and with exact search."""

import itertools
import math

import kaldi_decoder
import kaldifst
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
import fltop.kaldi
from fltop.decoder.lattices import LATTICE_ARC, GraphSearchConfig, decode_lattices, index_graphs
from fltop.files.graphs import K2_ARC
from fltop.options import PruningRule
from fltop.pruning import make_batch
from fltop.search import adaptive_beam
from problems import TOKENS, WordProblem
from reference import BackoffLM, ReferenceSearch, find_default_viterbi_path

SEEDS = st.integers(0, 2**32)
PRUNING = st.sampled_from([(8, 0.001), (2, 0.1), (4, 0.007)])
NAMES = ["-", "|", *"abcdefg"]
EXACT = {"rule": PruningRule(None, 0), "search_beam": math.inf, "max_active_states": 100_000}


def make_emissions(rng, length):
    """Logits with flat, uncertain and peaked frames, of which some are certain blanks."""
    deviations = rng.choice(rng.choice([0.5, 2, 5, 9], 2), (length, 1))
    emissions = rng.normal(0, deviations, (length, len(NAMES)))
    emissions[:, 0] += 20 * (rng.random(length) < 0.2)
    return emissions.astype(np.float32)


def decode_path(arcs, emissions, rule=PruningRule(), **options):  # noqa: B008
    """Return the best path through (source, target, label, score) `arcs` as LATTICE_ARC rows."""
    graph = index_graphs(np.array(arcs, K2_ARC)[:, None].view(np.int32))
    config = GraphSearchConfig(graph, rule, **options)
    return decode_lattices(config, make_batch([emissions]), False, 1)[0].view(LATTICE_ARC)[:, 0]


@settings(max_examples=30)
@given(
    seed=SEEDS, pruning=PRUNING, max_word_length=st.sampled_from([3, 3, 14]), is_small=st.booleans()
)
def test_decode_matches_default_policy(scratch_directory, seed, pruning, max_word_length, is_small):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, max_word_length + 1, rng.choice([4, 60]))
    words = sorted({"".join(rng.choice(NAMES[2:], length)) for length in lengths})
    lm, emissions = BackoffLM(rng, words, 2), make_emissions(rng, 30)
    weights = {"lm_weight": rng.choice([0.7, 2.5]), "word_score": rng.normal()}
    decoder = fltop.Decoder(
        NAMES,
        lm.write(scratch_directory / "lm.arpa"),
        {word: [[*word, "|"]] for word in words},
        blank="-",
        top_n=pruning[0],
        relative_threshold=pruning[1],
        **weights,
    )
    lexicon = {word: [list(map(NAMES.index, f"{word}|"))] for word in words}
    reference = ReferenceSearch(len(NAMES), 0, 1, lexicon, lm, **weights)
    expected = reference.run_default_search(emissions, pruning, lambda words: words[-1:], is_small)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adaptive_beam, "_SMALL_LEXICON_SIZE", 10_000 * is_small)
        assert decoder.decode(emissions)[0].score == pytest.approx(max(expected.values()), abs=1e-3)
        assert decoder.profile(emissions).hypotheses.tolist() == reference.hypothesis_counts


@settings(max_examples=20)
@given(seed=SEEDS, pruning=PRUNING, arcs_per_state=st.sampled_from([1, 4]))
def test_graph_search_matches_default_policy(seed, pruning, arcs_per_state):
    rng, state_count, arcs = np.random.default_rng(seed), 400, []
    for source in range(state_count):
        for label in [0, *np.sort(rng.integers(1, len(NAMES), size=arcs_per_state)).tolist()]:
            score = float(np.float32(rng.normal(-1)))
            arcs.append((source, int(rng.integers(state_count)), label, score))
        arcs += [(source, state_count, -1, 0.0)] * (rng.random() < 0.3)
    emissions = make_emissions(rng, 25)
    expected = find_default_viterbi_path(arcs, emissions, pruning)
    actual = decode_path(arcs, emissions, PruningRule(*pruning))["arc"].tolist()
    assert actual == (expected[1] if expected else [])


def test_graph_step_overflows_only_before_tokens_are_restored():
    """The survivor's arcs exceed the back-pointers, and the restored token then prunes them."""
    arcs = [(0, 1, 0, 0), (0, 2, 0, -1), (1, 1, 1, 0), (1, 4, -1, 0), *[(2, 3, 2, -40)] * 70_000]
    emissions = np.array([[0, -20, -20], [-20, -9, 0]], np.float32)
    assert decode_path(arcs, emissions)["label"].tolist() == [0, 1, -1]


@pytest.mark.parametrize("search", ["lexicon", "open"])
@settings(max_examples=20)
@given(seed=SEEDS, tokens=st.sampled_from(list(TOKENS)), log_add=st.booleans())
def test_first_of_nbest_never_scores_below_one_best(
    scratch_directory, search, seed, tokens, log_add
):
    problem = WordProblem(seed, tokens, search, scratch_directory, log_add)
    emissions = problem.make_emissions(60, std=6)
    [expected] = problem.make_decoder(top_n=2).decode(emissions)
    actual = problem.make_decoder(top_n=2, nbest=8).decode(emissions)
    assert actual[0].score >= expected.score - 1e-6
    assert len({hypothesis.text for hypothesis in actual}) == len(actual)


@pytest.mark.parametrize("search", ["lexicon", "open"])
@settings(max_examples=20)
@given(seed=SEEDS, tokens=st.sampled_from(list(TOKENS)), chunk_count=st.integers(1, 40))
def test_adaptive_nbest_stream_matches_decode(scratch_directory, search, seed, tokens, chunk_count):
    problem = WordProblem(seed, tokens, search, scratch_directory, False)
    emissions, decoder = problem.make_emissions(300, std=6), problem.make_decoder(top_n=2, nbest=3)
    stream, chunks = decoder.stream(), np.array_split(emissions, chunk_count)
    final = [word for chunk in chunks for word in stream.feed(chunk).final]
    actual = stream.finish()
    assert actual == decoder.decode(emissions)
    assert final == actual[0].words[: len(final)]


def test_final_words_of_nbest_stream_start_its_result(data):
    """In utterances 30 and 57, the 1-best search wins with a path that the n-best search pruned."""
    files = "wav2vec2/tokens.txt", "lm/3gram-pruned.arpa.gz", "wav2vec2/lexicon.txt"
    decoder = fltop.Decoder(*(data / file for file in files), nbest=3, lm_weight=2, word_score=1)
    with np.load(data / "noisy/dev-clean.npz") as archive:
        utterances = list(archive.values())
    final_count = 0
    for emissions in utterances:
        stream = decoder.stream()
        final = [word for chunk in np.array_split(emissions, 8) for word in stream.feed(chunk)[0]]
        assert final == stream.finish()[0].words[: len(final)]
        final_count += len(final)
    assert final_count > 5 * len(utterances)


@pytest.fixture(scope="module")
def speech(data, utterances):
    """wav2vec2's token names, and (emissions, transcript) of its utterances under 300 frames."""
    pairs = zip(*utterances("wav2vec2", "test-other"), strict=True)
    names = (data / "wav2vec2/tokens.txt").read_text().split()
    return names, [(emissions, text) for emissions, text in pairs if len(emissions) < 300]


def make_sentence_arcs(names, texts, accepts_silence=False, loops=False):
    """Return the arcs of the CTC graph of any one of `texts`, or with `loops` of any sequence."""
    arcs, state_count, final_states = [(0, 0, 0)], 1, [0] * accepts_silence
    for text in texts:
        token_state, blank_state, last_token = None, 0, None
        for token in map(names.index, text.replace(" ", "|") + "|"):
            state = state_count
            arcs += [(blank_state, state, token), (state, state, token)]
            arcs += [(state, state + 1, 0), (state + 1, state + 1, 0)]
            arcs += [(token_state, state, token)] * (last_token not in (None, token))
            token_state, blank_state, last_token, state_count = state, state + 1, token, state + 2
        arcs += [(token_state, 0, 0)] * loops
        final_states += [token_state, blank_state]
    arcs += [(state, state_count, -1) for state in final_states]
    return sorted(((*arc, 0.0) for arc in arcs), key=lambda arc: (arc[0], arc[2] % 2**32))


def test_grammar_that_accepts_silence_keeps_misrecognized_sentences(speech):
    names, pairs = speech
    for emissions, text in pairs:
        arcs = make_sentence_arcs(names, [text], accepts_silence=True)
        actual, expected = decode_path(arcs, emissions), decode_path(arcs, emissions, **EXACT)
        assert actual["score"].sum() == pytest.approx(expected["score"].sum(), abs=1e-2)


def test_loop_over_sentences_loses_none(speech):
    names, pairs = speech
    arcs = make_sentence_arcs(names, [text for _, text in pairs], accepts_silence=True, loops=True)
    for start in range(0, len(pairs), 3):
        utterances, texts = zip(*pairs[start : start + 3], strict=True)
        emissions, true_arcs = (
            np.concatenate(utterances),
            make_sentence_arcs(names, texts, True, True),
        )
        actual, expected = decode_path(arcs, emissions), decode_path(true_arcs, emissions, **EXACT)
        assert actual["score"].sum() >= expected["score"].sum() - 1e-2


def find_word_ends(names, text, emissions, **options):
    path = decode_path(make_sentence_arcs(names, [text]), emissions, **options)
    runs = itertools.groupby(path[["label", "frame"]].tolist(), lambda step: step[0])
    return np.array([next(run)[1] for label, run in runs if label == names.index("|")])


@pytest.mark.parametrize("first_omitted", [1, 3, 5])
def test_alignment_across_untranscribed_speech_is_as_accurate_as_exact(speech, first_omitted):
    names, (utterances, texts) = speech[0], zip(*speech[1][:35], strict=True)
    starts, indices = (
        np.cumsum([0, *map(len, utterances)]),
        np.delete(range(35), np.s_[first_omitted::7]),
    )
    true_ends = [starts[i] + find_word_ends(names, texts[i], utterances[i]) for i in indices]
    arguments = names, " ".join(texts[index] for index in indices), np.concatenate(utterances)
    actual, expected = (
        np.sum(abs(find_word_ends(*arguments, **options) - np.concatenate(true_ends)) > 50)
        for options in ({}, EXACT)
    )
    assert actual <= expected + 1  # A word beside a gap can have two alignments that nearly tie.


def test_lexicon_of_sentences_gives_no_empty_result(speech):
    names, pairs = speech
    lexicon = {text.replace(" ", "_"): [[*text.replace(" ", "|"), "|"]] for _, text in pairs}
    actual = fltop.Decoder(names, lexicon=lexicon).decode_batch([e for e, _ in pairs])
    assert [best.text for [best] in actual] == [text.replace(" ", "_") for _, text in pairs]


def test_faster_decoder_reaches_final_state_wherever_kaldi_does(speech):
    names, pairs = speech
    options, reached_count = kaldi_decoder.FasterDecoderOptions(16, 3000, 20), 0
    for (emissions, text), (_, other_text) in itertools.pairwise(pairs):
        arcs = make_sentence_arcs(names, [f"{text} {other_text.split()[0]}"])
        lines = (f"{s} {t} {label + 1} 0" if label >= 0 else f"{s}" for s, t, label, _ in arcs)
        fst = kaldifst.compile("\n".join(lines), acceptor=False, keep_state_numbering=True)
        actual, expected = (m.FasterDecoder(fst, options) for m in (fltop.kaldi, kaldi_decoder))
        actual.decode(fltop.kaldi.DecodableCtc(emissions))
        expected.decode(kaldi_decoder.DecodableCtc(emissions))
        assert actual.reached_final() >= expected.reached_final()
        reached_count += expected.reached_final()
    assert reached_count > len(pairs) / 2
