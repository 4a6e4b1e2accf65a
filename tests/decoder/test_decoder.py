import gc
import itertools
import json
import math
import multiprocessing
import os
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fltop
from fltop.evaluation.wer import count_errors
from reference import BackoffLM, make_peaked_emissions

TOKENS = ["-", "|", "a", "b"]
VALID_EMISSIONS = make_peaked_emissions(TOKENS, "a - b | a")


def get_best_texts(results):
    return [hypotheses[0].text for hypotheses in results]


def load_decoder(data, model="wav2vec2", lm="3gram-pruned.arpa.gz", **options):
    model_directory = data / model
    return fltop.Decoder(
        model_directory / "tokens.txt",
        data / "lm" / lm,
        model_directory / "lexicon.txt",
        **options,
    )


@pytest.fixture(scope="module")
def decoder(data):
    return load_decoder(data)


@pytest.fixture(scope="module")
def emissions(utterances):
    return utterances("wav2vec2", "dev-other")[0][:40]


def test_decode_batch_with_the_papers_options_reaches_its_wer(data, utterances):
    batch, references = utterances("wav2vec2", "test-other")
    options = {"top_n": 4, "relative_threshold": 0.007, "beam_size": 1000, "beam_threshold": 25}
    decoder = load_decoder(data, lm="4gram.arpa.gz", word_score=0.95, **options)
    assert count_errors(references, get_best_texts(decoder.decode_batch(batch))).percent < 7.8


def test_decode_without_an_lm_returns_the_greedy_path(data, emissions):
    decoder = fltop.Decoder(data / "wav2vec2/tokens.txt")
    for utterance, (actual,) in zip(emissions, decoder.decode_batch(emissions), strict=True):
        assert actual.score == pytest.approx(utterance.max(1).sum(dtype=float), abs=1e-9)
        assert actual.tokens == [
            token for token, _ in itertools.groupby(utterance.argmax(1)) if token
        ]


def test_decode_handles_the_tied_scores_of_pyctcdecodes_sample(data):
    emissions = json.loads((data / "toolkits/pyctcdecode/libri_logits.json").read_text())
    decoder = fltop.Decoder([*" abcdefghijklmnopqrstuvwxyz'", ""])
    assert decoder.decode(np.array(emissions, float))[0].text.startswith(
        "i have a good deal of will"
    )


@pytest.mark.parametrize("log_add", [False, True])
def test_nbest_returns_distinct_texts_in_score_order(data, emissions, log_add):
    for hypotheses in load_decoder(data, nbest=10, log_add=log_add).decode_batch(emissions):
        scores = [hypothesis.score for hypothesis in hypotheses]
        assert len({hypothesis.text for hypothesis in hypotheses}) == 10
        assert scores == sorted(scores, reverse=True)


def test_decode_returns_the_same_text_for_logits(decoder, emissions):
    shifts = np.random.default_rng(0).integers(-30, 30, (len(emissions[0]), 1))
    expected, actual = (
        decoder.decode(scores)[0] for scores in (emissions[0], emissions[0] + shifts)
    )
    assert actual.text == expected.text
    assert actual.score == pytest.approx(expected.score + shifts.sum(), abs=1e-3)


def test_decode_batch_of_padded_tensor_matches_decode(decoder, emissions):
    emissions = [*emissions, emissions[0][:0]]
    expected = [decoder.decode(utterance) for utterance in emissions]
    padded = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.from_numpy, emissions)), False, math.nan
    )
    lengths = torch.tensor(list(map(len, emissions)))
    assert decoder.decode_batch(padded.transpose(0, 1), lengths, threads=5) == expected
    assert expected[-1][0].text == "" and decoder.decode_batch([]) == []


def test_decode_batch_is_thread_safe(decoder, emissions):
    expected = decoder.decode_batch(emissions, threads=1)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(decoder.decode_batch, [emissions] * 16)) == [expected] * 16


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_decode_batch_returns_the_same_in_a_worker_process(decoder, emissions, method):
    expected = decoder.decode_batch(emissions, threads=2)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(decoder.decode_batch, (emissions, None, 2)) == expected


def test_discarded_decoders_leak_no_memory_descriptors_or_mappings(data, emissions):
    def use_decoder(lm):
        decoder = fltop.Decoder(data / "wav2vec2/tokens.txt", data / "lm" / lm, hotwords=["cat"])
        decoder.decode_batch(emissions[:4], threads=2)
        decoder.stream().feed(emissions[0])

    def measure_resources():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("small.")
        return tracemalloc.get_traced_memory()[0], len(os.listdir("/dev/fd")), maps

    lm_names = ["small.arpa", "small.probing.bin", "small.probing.bin", "small.trie.bin"]
    for lm in lm_names:
        use_decoder(lm)
    tracemalloc.start()
    before = measure_resources()
    for lm in lm_names * 25:
        use_decoder(lm)
    after = measure_resources()
    tracemalloc.stop()
    assert after[0] - before[0] < 200_000 and after[1:] == before[1:]


@pytest.mark.parametrize(("batch_size", "frame_count"), [(20_000, 30), (2, 1_000_000)])
def test_sigint_interrupts_decode_batch_and_leaves_the_decoder_usable(batch_size, frame_count):
    decoder = fltop.Decoder(TOKENS, top_n=None, log_add=True, beam_size=10_000, beam_threshold=1e6)
    expected = decoder.decode(VALID_EMISSIONS)
    flat_emissions = np.random.default_rng(0).normal(size=(frame_count, 4)).astype(np.float32)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        decoder.decode_batch([flat_emissions] * batch_size, threads=2)
    signal.signal(signal.SIGINT, previous_handler)
    assert decoder.decode(VALID_EMISSIONS) == expected


def test_decode_of_ten_minutes_matches_the_wer_of_its_utterances(decoder, utterances):
    batch, references = utterances("wav2vec2", "dev-other")
    joined_text = pickle.loads(pickle.dumps(decoder)).decode(np.concatenate(batch))[0].text
    separate_wer = count_errors(references, get_best_texts(decoder.decode_batch(batch))).percent
    assert count_errors([" ".join(references)], [joined_text]).percent < separate_wer + 0.5


@pytest.mark.parametrize(
    ("emissions", "message"),
    [
        (np.exp(VALID_EMISSIONS), "probabilities"),
        (np.eye(6, 4), "probabilities"),
        (np.where(VALID_EMISSIONS > -1, np.nan, VALID_EMISSIONS), "NaN in frame 0"),
        (np.where(VALID_EMISSIONS > -1, np.inf, VALID_EMISSIONS), r"\+inf"),
        (np.full((2, 4), -np.inf), "-inf for every token"),
        (VALID_EMISSIONS[:, :3], "3 columns .* 4 tokens"),
        (VALID_EMISSIONS[None], r"shape \(T, V\)"),
        (VALID_EMISSIONS.astype(int), "floating point"),
        ("file.npy", "shape"),
    ],
)
def test_decode_rejects_invalid_emissions(emissions, message):
    decoder = fltop.Decoder(TOKENS)
    with pytest.raises(ValueError, match=message):
        decoder.decode(emissions)
    assert decoder.decode(VALID_EMISSIONS)[0].text == "ab a"


def test_decode_batch_error_names_the_frame_and_utterance():
    batch = np.tile(VALID_EMISSIONS, (50, 200, 1))
    batch[41, 7, 2] = np.nan
    with pytest.raises(ValueError, match="frame 7 of utterance 41"):
        fltop.Decoder(TOKENS).decode_batch(batch, threads=4)
    with pytest.raises(ValueError, match="probabilities"):
        fltop.Decoder(TOKENS).decode_batch([VALID_EMISSIONS, np.exp(VALID_EMISSIONS)])


@pytest.mark.parametrize("lengths", [[5], [5, 6], [-1, 5], [1.0, 0.5], [1.0, 1.0], [[5, 5]], 5])
def test_decode_batch_rejects_invalid_lengths(lengths):
    with pytest.raises(ValueError, match="lengths"):
        fltop.Decoder(TOKENS).decode_batch(np.stack([VALID_EMISSIONS, VALID_EMISSIONS]), lengths)


@pytest.mark.parametrize(
    "option",
    [
        {"top_n": 0},
        {"top_n": 2.5},
        {"relative_threshold": 1.5},
        {"relative_threshold": math.nan},
        {"beam_size": 10**9},
        {"beam_threshold": -1},
        {"lm_weight": math.inf},
        {"word_score": "1"},
        {"unk_score": math.nan},
        {"nbest": 0},
        {"blank": 4},
        {"separator": "_"},
        {"lm": 5},
        {"lm_unit": "words"},
        {"lm_unit": "token", "lexicon": {"a": [["a"]]}},
        {"hotwords": 5},
        {"hotword_weight": math.nan},
        {"lexicon": [5]},
        {"lexicon": {"ab": ["a", "b", "|"]}},
        {"lexicon": {"a": [["a"]], "ab": []}},
    ],
)
def test_decoder_rejects_an_invalid_option_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fltop.Decoder(TOKENS, **option)


def test_decoder_rejects_an_lm_with_disjoint_vocabulary(tmp_path):
    lm = BackoffLM(np.random.default_rng(0), ["XY", "X", "Y"], 2).write(tmp_path / "lm.arpa")
    for options in {"lm_unit": "token"}, {"lexicon": {"ab": [["a", "b", "|"]], "a": [["a", "|"]]}}:
        with pytest.raises(ValueError, match="same language"):
            fltop.Decoder(TOKENS, lm, **options)


def test_decoder_rejects_a_token_lm_with_a_lexicon(data, tmp_path):
    lm = BackoffLM(np.random.default_rng(0), list("|ABCDE"), 2).write(tmp_path / "lm.arpa")
    with pytest.raises(ValueError, match="over tokens"):
        fltop.Decoder(data / "wav2vec2/tokens.txt", lm, data / "wav2vec2/lexicon.txt")


def test_decode_batch_returns_the_same_texts_for_every_lm_format(data, emissions):
    names = "small.arpa", "small.probing.bin", "small.trie.bin"
    arpa, *binaries = (
        get_best_texts(load_decoder(data, lm=name).decode_batch(emissions)) for name in names
    )
    assert binaries == [arpa, arpa]


def test_stream_with_a_kenlm_trie_matches_decode(data, emissions):
    decoder = fltop.Decoder(data / "wav2vec2/tokens.txt", data / "lm/small.trie.bin")
    stream = decoder.stream()
    for chunk in np.array_split(emissions[0], 20):
        stream.feed(chunk)
    assert stream.finish() == decoder.decode(emissions[0])
