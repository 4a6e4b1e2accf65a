import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from graphs import compile_fst, make_random_emissions, make_random_fst
from problems import SEARCHES, TOKENS, WordProblem
from reference import make_peaked_emissions

LETTERS = ["-", "|", "a", "b"]


def get_texts(words):
    return [word.text for word in words]


def find_turn_ends(emissions, names, endpoint):
    """The reference implementation: yield the number of frames before each end of a turn."""
    blank_count = None
    for frame, best_token in enumerate(emissions.argmax(1), 1):
        if names[best_token] not in "-|":
            blank_count = 0
        elif names[best_token] == "-" and blank_count is not None:
            blank_count += 1
        if blank_count == endpoint:
            blank_count = None
            yield frame


def shift_times(hypothesis, offset):
    words = [
        replace(word, start=word.start + offset, end=word.end + offset) for word in hypothesis.words
    ]
    return replace(hypothesis, words=words)


def load_graph_decoder(directory, fst, tokens):
    (directory / "tokens.txt").write_text("\n".join(tokens), "utf-8")
    (directory / "words.txt").write_text("<eps> 0\na 1\nab 2\nbc 3\n")
    fst.write(str(directory / "HLG.fst"))
    return fltop.GraphDecoder(directory / "HLG.fst", blank=0)


def assert_turns_match_decode(decoder, emissions, names, endpoint, boundaries):
    """Feed `emissions` split at `boundaries`, and compare with an offline call for each turn."""
    ends = [0, *find_turn_ends(emissions, names, endpoint), len(emissions)]
    *ended_turns, last_turn = (
        [shift_times(hypothesis, start) for hypothesis in decoder.decode(emissions[start:stop])]
        for start, stop in itertools.pairwise(ends)
    )
    ended_turns = [turn for turn in ended_turns if turn[0].text]
    ended_words = [word for turn in ended_turns for word in turn[0].words]
    expected_words = ended_words + last_turn[0].words

    stream = decoder.stream(endpoint=endpoint)
    updates = [stream.feed(chunk) for chunk in np.split(emissions, boundaries)]
    assert [turn for update in updates for turn in update.turns] == ended_turns
    final = [word for update in updates for word in update.final]
    assert len(final) >= len(ended_words) and final == expected_words[: len(final)]
    partial_result, (best, *_) = stream.result(), stream.finish()
    assert partial_result == best and best.words == expected_words
    assert stream.frames == len(emissions)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    flags=st.tuples(*[st.booleans()] * 3),
    split_count=st.integers(0, 99),
)
def test_stream_turns_match_decode_of_each_turn_for_any_chunking(
    scratch_directory, tokens, search, seed, flags, split_count
):
    log_add, has_hotwords, has_nbest = flags
    problem = WordProblem(seed, tokens, search, scratch_directory, log_add, has_hotwords)
    decoder = problem.make_decoder(beam_size=8, nbest=3 if has_nbest else 1)
    emissions = problem.make_emissions(200, std=4)
    emissions[np.repeat(problem.rng.random(50) < 0.4, 4), problem.names.index("-")] = 30
    boundaries = sorted(problem.rng.integers(0, 201, split_count))
    assert_turns_match_decode(decoder, emissions, problem.names, 6, boundaries)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    tokens=st.sampled_from([["-", "|", *"abc"], ["-", "▁a", "b", "▁b", "c"], ["-", *"abcd"]]),
    split_count=st.integers(0, 40),
    endpoint=st.integers(1, 6),
)
def test_graph_stream_turns_match_decode_of_each_turn_for_any_chunking(
    scratch_directory, seed, tokens, split_count, endpoint
):
    decoder = load_graph_decoder(scratch_directory, make_random_fst(seed), tokens)
    emissions, rng = make_random_emissions(seed, 80), np.random.default_rng(seed)
    emissions[np.repeat(rng.random(20) < 0.4, 4), 0] = 30
    boundaries = sorted(rng.integers(0, 81, split_count))
    assert_turns_match_decode(decoder, emissions, tokens, endpoint, boundaries)


def test_graph_endpoint_restarts_the_graph_and_does_not_warn_about_an_empty_last_turn(
    tmp_path, caplog
):
    # The graph accepts exactly one word, which is the token "a" between optional blanks.
    fst = compile_fst("0 0 1 0\n0 1 3 1\n1 1 1 0\n1")
    stream = load_graph_decoder(tmp_path, fst, LETTERS).stream(endpoint=2)
    update = stream.feed(make_peaked_emissions(LETTERS, "- a - - - a - -", 0.999))
    assert [(word.text, word.start) for word in update.final] == [("a", 1), ("a", 5)]
    assert [turn[0].text for turn in update.turns] == ["a", "a"] and not update.tail
    assert stream.finish()[0].text == "a a"
    assert not caplog.text


def test_endpoint_finalizes_the_tail_once():
    stream = fltop.Decoder(LETTERS).stream(endpoint=3)
    chunk_labels = "- - - - a b", "- | -", "-", "- - - - - -", "b - - - a"
    updates = [stream.feed(make_peaked_emissions(LETTERS, frames, 1)) for frames in chunk_labels]
    assert [(get_texts(final), get_texts(tail)) for final, tail in updates] == [
        ([], ["ab"]),
        ([], ["ab"]),
        (["ab"], []),
        ([], []),
        (["b"], ["a"]),
    ]
    assert [len(update.turns) for update in updates] == [0, 0, 1, 0, 1]
    assert pickle.loads(pickle.dumps(updates[-1])).turns == updates[-1].turns
    assert updates[-1].final == [fltop.Word("b", 16, 17, 1.0)]
    assert stream.finish()[0].text == "ab b a"


def test_endpoint_restarts_the_lm_context(tmp_path):
    unigrams = "-99 <s> 0\n-1 </s>\n-1 a 0\n-1 b 0\n"
    bigrams = "-0.01 <s> a\n-0.01 a b\n"
    (tmp_path / "lm").write_text(
        f"\\data\\\nngram 1=4\nngram 2=2\n\\1-grams:\n{unigrams}\\2-grams:\n{bigrams}\\end\\\n"
    )
    decoder = fltop.Decoder(LETTERS, tmp_path / "lm", {word: [[word, "|"]] for word in "ab"})
    emissions = make_peaked_emissions(LETTERS, "a | - - - a", 0.999)
    emissions[-1] = np.log([1e-4, 1e-4, 0.5, 0.5])
    stream = decoder.stream(endpoint=3)
    stream.feed(emissions)
    [best] = stream.finish()
    assert (decoder.decode(emissions)[0].text, best.text) == ("a b", "a a")
    assert best.lm_score == pytest.approx(-2.02)


def test_endpoint_ends_turns_between_real_utterances(data, utterances):
    decoder = fltop.Decoder(data / "wav2vec2/tokens.txt", data / "lm/small.arpa")
    stream, pause = (
        decoder.stream(endpoint=100),
        make_peaked_emissions(decoder.tokens, "<pad> " * 100, 0.99999),
    )
    for speech in utterances("wav2vec2", "dev-other")[0][:10]:
        assert not stream.feed(speech).turns
        update = stream.feed(pause)
        assert not update.tail and update.turns[0][0].text == decoder.decode(speech)[0].text


@pytest.mark.parametrize(
    ("tokens", "frames", "expected"),
    [
        (LETTERS, "- - - - a b | a b | a b | a b | a -", ["ab ab", "ab ab", "a"]),
        (LETTERS, "a b a b a b a b a b", ["abababab", "ab"]),
        (["-", "▁a", "b"], "▁a b b ▁a ▁a b ▁a b - - ▁a", ["ab ab", "ab", "a"]),
        (["-", "你", "好"], "你 - 好 你 你 好 - 你 好 你", ["你好你", "好你好", "你"]),
    ],
)
@pytest.mark.parametrize("chunk_count", [1, 3, 20])
def test_max_turn_ends_a_turn_between_words_if_possible(tokens, frames, expected, chunk_count):
    stream = fltop.Decoder(tokens).stream(max_turn=8)
    chunks = np.array_split(make_peaked_emissions(tokens, frames, 0.999), chunk_count)
    turns = [turn[0].text for chunk in chunks for turn in stream.feed(chunk).turns]
    assert turns == expected[:-1] and stream.finish()[0].text == " ".join(expected)


def test_max_turn_bounds_the_turns_of_real_speech_and_splits_no_word(data, utterances):
    decoder = fltop.Decoder(data / "wav2vec2/tokens.txt")
    emissions = np.concatenate(utterances("wav2vec2", "dev-other")[0][:10])
    stream = decoder.stream(max_turn=150)
    turns = [turn[0].words for turn in stream.feed(emissions).turns]
    assert len(turns) > 10 and max(words[-1].end - words[0].start for words in turns) <= 150
    assert stream.finish()[0].text == decoder.decode(emissions)[0].text


def test_set_hotwords_applies_from_the_next_turn():
    turn = make_peaked_emissions(LETTERS, "- a - a | - - - -", 0.999)
    turn[3] = np.log([1e-4, 1e-4, 0.6, 0.4])
    decoder = fltop.Decoder(LETTERS, lexicon={"aa": [["a", "a", "|"]]})
    stream, other_stream = decoder.stream(endpoint=3), decoder.stream(endpoint=3)
    stream.feed(turn[:2])
    stream.set_hotwords(["ab"])  # Within a turn.
    stream.feed(np.concatenate([turn[2:], turn]))
    stream.set_hotwords([])  # Between turns.
    stream.feed(turn)
    with pytest.raises(ValueError, match="weight"):
        stream.set_hotwords({"ab": float("nan")})
    stream.set_hotwords(["ab"])
    stream.feed(turn)
    words = [(word.text, word.start) for word in stream.finish()[0].words]
    assert words == [("aa", 1), ("ab", 10), ("aa", 19), ("ab", 28)]
    assert other_stream.feed(turn).turns[0][0].text == decoder.decode(turn)[0].text == "aa"


def test_set_hotwords_needs_turns_and_a_ctc_search(tmp_path):
    with pytest.raises(ValueError, match="needs a stream with an endpoint or a max_turn"):
        fltop.Decoder(LETTERS).stream().set_hotwords(["ab"])
    decoder = load_graph_decoder(tmp_path, compile_fst("0 0 1 0\n0 1 3 1\n1"), LETTERS)
    with pytest.raises(ValueError, match="takes no hotwords"):
        decoder.stream(max_turn=9).set_hotwords(["ab"])


@pytest.mark.parametrize("name", ["endpoint", "max_turn"])
@pytest.mark.parametrize("value", [0, -1, 0.5, True, "9"])
def test_stream_rejects_an_invalid_turn_limit(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        fltop.Decoder(LETTERS).stream(**{name: value})
