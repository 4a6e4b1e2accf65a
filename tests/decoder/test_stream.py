import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from problems import SEARCHES, TOKENS, WordProblem
from reference import make_peaked_emissions

LETTERS = ["-", "|", "a", "b"]


def feed_and_finish(stream, emissions, chunk_size=10):
    """Return the update of segment chunk, and the result of `finish`."""
    updates = [
        stream.feed(emissions[start : start + chunk_size])
        for start in range(0, len(emissions), chunk_size)
    ]
    return updates, stream.finish()


def collect_final_words(updates):
    return [word for update in updates for word in update.final]


@pytest.fixture(scope="module")
def decoder(data):
    return fltop.Decoder(data / "wav2vec2/tokens.txt", data / "lm/3gram-pruned.arpa.gz")


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), flags=st.tuples(*[st.booleans()] * 3))
def test_stream_matches_decode_for_any_chunking(scratch_directory, tokens, search, seed, flags):
    log_add, has_hotwords, has_nbest = flags
    problem = WordProblem(seed, tokens, search, scratch_directory, log_add, has_hotwords)
    decoder = problem.make_decoder(beam_size=8, nbest=3 if has_nbest else 1)
    emissions = problem.make_emissions(400, std=4)
    emissions[np.repeat(problem.rng.random(100) < 0.3, 4), problem.names.index("-")] = 30
    boundaries = [0, *sorted(problem.rng.integers(0, 401, 60)), 400]
    stream, final = decoder.stream(), []
    for index, (start, stop) in enumerate(itertools.pairwise(boundaries)):
        update = stream.feed(emissions[start:stop])
        final += update.final
        if index % 10 == 0:
            partial_result = stream.result()
            assert partial_result == decoder.decode(emissions[:stop])[0]
            assert final == partial_result.words[: len(final)]
            assert log_add or final + update.tail == partial_result.words
    partial_results, results = stream.get_partial_results(), stream.finish()
    assert results == partial_results == decoder.decode(emissions)
    assert final == results[0].words[: len(final)]


@pytest.mark.parametrize("has_lexicon", [False, True])
@pytest.mark.parametrize("model", ["wav2vec2", "parakeet"])
def test_feed_finalizes_words_of_real_speech_with_a_short_tail(
    data, utterances, model, has_lexicon
):
    lexicon = data / model / "lexicon.txt" if has_lexicon else None
    decoder = fltop.Decoder(data / model / "tokens.txt", data / "lm/small.arpa", lexicon)
    emissions = np.concatenate(utterances(model, "dev-other")[0][:20])
    updates, results = feed_and_finish(decoder.stream(), emissions)
    assert results == decoder.decode(emissions)
    assert collect_final_words(updates) + updates[-1].tail == results[0].words
    assert np.mean([len(update.tail) for update in updates]) < 5


@given(st.integers(0, 2**32))
def test_stream_matches_decode_for_tokens_with_several_words(seed):
    names, rng = ["<pad>", "|", "(笑)(笑)", "中a", "a", "\u3000"], np.random.default_rng(seed)
    decoder, emissions = fltop.Decoder(names), rng.normal(0, 4, (rng.integers(1, 30), len(names)))
    updates, (best,) = feed_and_finish(decoder.stream(), emissions, 1)
    assert collect_final_words(updates) + updates[-1].tail == best.words
    assert "".join(word.text for word in best.words) == best.text.replace(" ", "")


def test_feed_finalizes_a_word_once_the_next_starts():
    stream = fltop.Decoder(LETTERS).stream()
    updates = [
        stream.feed(make_peaked_emissions(LETTERS, labels, 1))
        for labels in ("a", "b | -", "- b", "b")
    ]
    texts = [[[word.text for word in words] for words in update] for update in updates]
    assert texts == [[[], ["a"]], [[], ["ab"]], [["ab"], ["b"]], [[], ["b"]]]
    assert updates[-1].tail == [fltop.Word("b", 5, 7, 1.0)] and stream.frames == 7


def test_streams_on_several_threads_match_decode(decoder, utterances):
    batch = utterances("wav2vec2", "dev-other")[0][:16]
    hotwords = [["the"] * (index % 2) for index in range(16)]
    streams = [decoder.stream(hotwords=words) for words in hotwords]
    with ThreadPoolExecutor(8) as pool:
        results = [hypotheses for _, hypotheses in pool.map(feed_and_finish, streams, batch)]
    assert results == [
        decoder.decode(emissions, hotwords=words)
        for emissions, words in zip(batch, hotwords, strict=True)
    ]
    assert pickle.loads(pickle.dumps(results)) == results


def make_noisy_pause(names, frame_count, seed=0):
    """Return blank frames, in each of which one other token survives pruning."""
    pause = make_peaked_emissions(names, f"{names[0]} " * frame_count, 0.99999)
    rng = np.random.default_rng(seed)
    pause[np.arange(frame_count), rng.integers(1, len(names), frame_count)] = rng.uniform(
        -6.5, -5, frame_count
    )
    return pause


def test_stream_matches_decode_across_long_noisy_pauses(decoder, utterances):
    parts = utterances("wav2vec2", "dev-other")[0][:4]
    pauses = [make_noisy_pause(decoder.tokens, 9000, seed) for seed in range(4)]
    emissions = np.concatenate(
        [segment for pair in zip(parts, pauses, strict=True) for segment in pair]
    )
    updates, results = feed_and_finish(decoder.stream(), emissions, 25)
    assert results == decoder.decode(emissions)
    assert collect_final_words(updates) + updates[-1].tail == results[0].words


@pytest.mark.parametrize("is_noisy", [False, True])
def test_stream_memory_grows_with_tokens_and_not_frames(decoder, utterances, is_noisy):
    speech = np.concatenate(utterances("wav2vec2", "dev-other")[0])
    silence = (
        make_noisy_pause(decoder.tokens, 500)
        if is_noisy
        else make_peaked_emissions(decoder.tokens, "<pad> " * 500, 0.99999)
    )
    stream = decoder.stream()
    stream.feed(speech[:1000])
    tracemalloc.start()
    for chunk in [*np.array_split(speech, 100), *[silence] * 400]:
        stream.feed(chunk)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 1_600_000 + 25 * len(stream.finish()[0].tokens)


def test_feed_of_an_invalid_chunk_leaves_the_stream_unchanged():
    decoder, emissions = fltop.Decoder(LETTERS), make_peaked_emissions(LETTERS, "a - b | a")
    stream = decoder.stream()
    stream.feed(emissions[:2])
    for invalid_chunk, message in (
        (emissions * np.nan, "NaN"),
        (emissions[:, :3], "columns"),
        (emissions[0], "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            stream.feed(invalid_chunk)
    stream.feed(emissions[2:])
    assert stream.finish() == decoder.decode(emissions)
    for call in stream.finish, stream.result, lambda: stream.feed(emissions):
        with pytest.raises(ValueError, match="finished"):
            call()


def test_stream_without_frames_returns_an_empty_hypothesis():
    decoder = fltop.Decoder(LETTERS)
    assert decoder.stream().finish() == [decoder.stream().result()] == [fltop.Hypothesis("", [], 0)]
