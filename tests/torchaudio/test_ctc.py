import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from torchaudio.models import decoder as stock

from fltop.torchaudio import CTCDecoderLM, CTCDecoderLMState, ctc_decoder
from reference import BackoffLM, make_peaked_emissions

TOKENS = ["-", "|", "f", "o", "b", "a", "r"]


def to_tuples(hypotheses):
    return [(h.tokens.tolist(), h.words, h.score, h.timesteps.tolist()) for h in hypotheses]


def make_batch(text):
    return torch.from_numpy(make_peaked_emissions(TOKENS, text))[None]


@pytest.fixture
def lexicon(tmp_path):
    (tmp_path / "lexicon.txt").write_text("foo f o o |\nbar b a r |\nfoobar f o o b a r |\n")
    return str(tmp_path / "lexicon.txt")


@pytest.fixture(scope="module")
def wav2vec2_options(data):
    return {
        "lexicon": str(data / "wav2vec2/lexicon.txt"),
        "tokens": str(data / "wav2vec2/tokens.txt"),
        "lm": str(data / "lm/3gram-pruned.arpa.gz"),
        "blank_token": "<pad>",
        "lm_weight": 1.0,
        "word_score": 0.95,
    }


@pytest.mark.peer
def test_ctc_decoder_signature_extends_stock_signature():
    def list_parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    expected = list_parameters(stock.ctc_decoder)
    assert list_parameters(ctc_decoder)[: len(expected)] == expected


@pytest.mark.peer
def test_ctc_decoder_matches_stock_on_real_emissions(wav2vec2_options, utterances):
    options = wav2vec2_options | {"beam_size": 1000, "beam_threshold": 25, "sil_score": -0.1}
    stock_decoder, decoder = (
        stock.ctc_decoder(**options),
        ctc_decoder(**options, relative_threshold=0),
    )
    emissions = utterances("wav2vec2", "test-clean")[0][::5]
    batches = [torch.from_numpy(utterance)[None] for utterance in emissions]
    pairs = [(stock_decoder(batch)[0][0], decoder(batch)[0][0]) for batch in batches]
    same_words = [
        actual.words == expected.words and actual.score >= expected.score - 1e-3
        for expected, actual in pairs
    ]
    assert sum(same_words) >= 0.99 * len(pairs)
    same_paths = [
        torch.equal(actual.tokens, expected.tokens)
        and torch.equal(actual.timesteps, expected.timesteps)
        for expected, actual in pairs
    ]
    assert sum(same_paths) >= 0.95 * len(pairs)


@pytest.mark.peer
@pytest.mark.parametrize("has_lexicon", [False, True])
@pytest.mark.parametrize("text", ["b a r |", "| b - a r | -", "- | | f o - o o | | - |", "- -"])
def test_tokens_and_timesteps_match_stock(lexicon, has_lexicon, text):
    arguments = lexicon if has_lexicon else None, TOKENS
    decoder = ctc_decoder(*arguments)
    actual, expected = (
        decoder(make_batch(text))[0][0],
        stock.ctc_decoder(*arguments)(make_batch(text))[0][0],
    )
    assert isinstance(decoder, stock.CTCDecoder) and isinstance(actual, stock.CTCHypothesis)
    assert (actual.words, actual.score) == (expected.words, pytest.approx(expected.score))
    torch.testing.assert_close(
        (actual.tokens, actual.timesteps), (expected.tokens, expected.timesteps)
    )
    assert decoder.idxs_to_tokens(actual.tokens) == [TOKENS[token] for token in expected.tokens]


@pytest.mark.peer
@pytest.mark.parametrize("log_add", [False, True])
def test_token_lm_scores_match_stock(tmp_path, log_add):
    """torchaudio scores the right tokens only if `lm_dict` lists them in order."""
    rng = np.random.default_rng(0)
    lm = str(BackoffLM(rng, TOKENS[1:], 2).write(tmp_path / "lm.arpa"))
    (tmp_path / "order.txt").write_text("\n".join([*TOKENS, "<unk>"]))
    options = {"lm": lm, "beam_size": 50_000, "lm_weight": 0.5, "log_add": log_add}
    stock_decoder = stock.ctc_decoder(None, TOKENS, lm_dict=str(tmp_path / "order.txt"), **options)
    decoder = ctc_decoder(None, TOKENS, relative_threshold=0, **options)
    batch = torch.from_numpy(rng.normal(0, 3, (20, 5, len(TOKENS))).astype(np.float32))
    expected = [hypotheses[0].score for hypotheses in stock_decoder(batch)]
    assert [hypotheses[0].score for hypotheses in decoder(batch)] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("silence", [{}, {"sil_token": "<blk>"}])
def test_ctc_decoder_accepts_word_pieces_without_sil_token(silence):
    names = ["<blk>", "▁a", "b"]
    decoder = ctc_decoder({"ab": [["▁a", "b"]]}, names, blank_token="<blk>", **silence)
    best = decoder(torch.from_numpy(make_peaked_emissions(names, "<blk> ▁a b b"))[None])[0][0]
    assert (best.words, best.tokens.tolist(), best.timesteps.tolist()) == (["ab"], [1, 2], [2, 3])


@pytest.mark.parametrize("nbest", [1, 3])
def test_decode_step_matches_offline_call(wav2vec2_options, utterances, nbest):
    decoder = pickle.loads(pickle.dumps(ctc_decoder(**wav2vec2_options, nbest=nbest)))
    for size, utterance in enumerate(utterances("wav2vec2", "dev-clean")[0][:8], 1):
        emissions = torch.from_numpy(utterance)
        decoder.decode_begin()
        for index, chunk in enumerate(emissions.split(size * size)):
            decoder.decode_step(chunk)
            if index == 2:
                expected = decoder(emissions[None, : 3 * size * size])[0]
                assert to_tuples(decoder.get_final_hypothesis()) == to_tuples(expected)
                with pytest.raises(ValueError, match="NaN"):
                    decoder.decode_step(torch.cat([chunk, chunk * math.nan]))
        decoder.decode_end()
        assert to_tuples(decoder.get_final_hypothesis()) == to_tuples(decoder(emissions[None])[0])
    with pytest.raises(RuntimeError, match="decode_begin"):
        decoder.decode_step(emissions)


class CountingLM(CTCDecoderLM):
    """Scores depend on the index and on the length of the history, as in torchaudio's tutorial."""

    def __init__(self, fault=None):
        super().__init__()
        self.depths, self.fault = {}, fault

    def start(self, start_with_nothing):
        state = CTCDecoderLMState()
        self.depths[state] = 0
        return state

    def score(self, state, index):
        next_state = state.child(index)
        self.depths[next_state] = self.depths[state] + 1
        if self.fault and self.depths[next_state] == 2:
            return next_state, self.fault()
        return next_state, math.sin(3 * index + self.depths[next_state])

    def finish(self, state):
        return self.score(state, -1)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["no lexicon", "lexicon", "lm_dict"])
def test_custom_lm_receives_same_indices_as_in_stock(tmp_path, lexicon, kind):
    (tmp_path / "words.txt").write_text("|\nbar\nfoobar\nfoo\n<unk>\n")
    options = {"lexicon": None if kind == "no lexicon" else lexicon, "tokens": TOKENS}
    options |= {"lm_dict": str(tmp_path / "words.txt") if kind == "lm_dict" else None}
    batch = torch.cat(
        [make_batch("f o - o b a r | b a r | -"), make_batch("b a r | f o - o | b a r |")]
    )
    stock_decoder = stock.ctc_decoder(**options, lm=CountingLM(), lm_weight=0.3)
    decoder = ctc_decoder(**options, lm=CountingLM(), lm_weight=0.3)
    for (actual,), (expected,) in zip(decoder(batch), stock_decoder(batch), strict=True):
        assert (actual.words, actual.score) == (
            expected.words,
            pytest.approx(expected.score, abs=1e-5),
        )
    assert decoder.tokens_dict.get_index("o") == stock_decoder.tokens_dict.get_index("o")
    if kind != "no lexicon":
        assert decoder.word_dict.get_index("foo") == stock_decoder.word_dict.get_index("foo")


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: math.nan, ValueError)]
)
def test_custom_lm_error_propagates_and_decoder_stays_usable(lexicon, fault, error):
    lm = CountingLM(fault)
    decoder, emissions = ctc_decoder(lexicon, TOKENS, lm), make_batch("b a r | b a r |")
    with pytest.raises(error):
        decoder(emissions)
    lm.fault = None
    assert decoder(emissions)[0][0].words == ["bar", "bar"]


@pytest.mark.peer
def test_ctc_decoder_matches_stock_on_torchaudio_test_assets(data):
    directory = data / "toolkits/torchaudio"
    files = [str(directory / name) for name in ("lexicon.txt", "tokens.txt", "kenlm.arpa")]
    emissions = make_batch("f o - o | b a r |")
    actual, expected = (
        ctc_decoder(*files)(emissions)[0][0],
        stock.ctc_decoder(*files)(emissions)[0][0],
    )
    assert (actual.words, actual.score) == (expected.words, pytest.approx(expected.score, abs=1e-5))
    assert ctc_decoder(None, files[1], directory / "kenlm_char.arpa")(emissions)[0][0].words == []


@pytest.mark.gpu
def test_cuda_tensors_decode_like_cpu_tensors(lexicon):
    decoder, emissions = ctc_decoder(lexicon, TOKENS, nbest=2), make_batch("b a r | f o - o |")
    expected = to_tuples(decoder(emissions)[0])
    assert to_tuples(decoder(emissions.cuda(), torch.tensor([9]))[0]) == expected
    decoder.decode_begin()
    for chunk in emissions[0].cuda().split(2):
        decoder.decode_step(chunk)
    decoder.decode_end()
    assert to_tuples(decoder.get_final_hypothesis()) == expected


def test_ctc_decoder_detects_separator_with_other_name():
    names = ["-", "<space>", "a", "b"]
    decoder = ctc_decoder({"a": [["a", "<space>"]], "b": [["b", "<space>"]]}, names)
    emissions = torch.from_numpy(make_peaked_emissions(names, "a <space> b"))[None]
    assert decoder(emissions, torch.tensor([3.0]))[0][0].words == ["a", "b"]


def test_nbest_distinguishes_token_sequences_with_equal_text():
    decoder = ctc_decoder(None, ["-", "t", "s", "ts"], nbest=20)
    results = [decoder.idxs_to_tokens(h.tokens) for h in decoder(torch.zeros(1, 2, 4) - 1.4)[0]]
    assert ["t", "s"] in results and ["ts"] in results


def test_empty_result_for_speech_logs_warning(lexicon, caplog):
    decoder = ctc_decoder(lexicon, TOKENS)
    speech = torch.from_numpy(make_peaked_emissions(TOKENS, "- r -", 0.9999))
    assert decoder(speech[None])[0][0].words == []
    for frames in (speech, speech[:1]):  # The second stream is silent.
        decoder.decode_begin()
        for frame in frames:
            decoder.decode_step(frame[None])
        decoder.decode_end()
    assert caplog.text.count("is empty") == 2
