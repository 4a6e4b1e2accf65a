"""The plugin accepts all input that torchaudio accepts, even if `fltop.Decoder` rejects it."""

import math
import pickle

import numpy as np
import pytest
import torch
from torchaudio.models import decoder as stock

import fltop
from fltop.torchaudio import ctc_decoder, cuda_ctc_decoder, substitutes
from reference import BackoffLM, make_peaked_emissions

TOKENS = ["-", "|", "f", "o", "b", "a", "r"]
LEXICON = "foo f o o |\nbar b a r |\nfoobar f o o b a r |\n"
EMISSIONS = torch.from_numpy(make_peaked_emissions(TOKENS, "f o - o | b a r | -"))[None]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def write_lm(tmp_path):
    rng = np.random.default_rng(0)
    return lambda words: str(BackoffLM(rng, words, 2).write(tmp_path / "lm.arpa"))


def assert_best_matches_stock(*arguments, call_args=(EMISSIONS,), **options):
    """Assert that the plugin's best hypothesis equals torchaudio's, and return it."""
    actual = ctc_decoder(*arguments, **options)(*call_args)[0][0]
    expected = stock.ctc_decoder(*arguments, **options)(*call_args)[0][0]
    assert (actual.words, actual.tokens.tolist()) == (expected.words, expected.tokens.tolist())
    assert actual.score == pytest.approx(expected.score, abs=1e-4)
    return actual


@pytest.mark.peer
@pytest.mark.parametrize(
    ("lexicon", "words"),
    [
        ("a-b a - b |\n" + LEXICON, ["foo", "bar"]),
        (LEXICON.replace("bar ", "b\xa0ar "), ["foo", "b\xa0ar"]),
        (LEXICON.replace("bar ", "b\u3000\u2028\x1far "), ["foo", "b\u3000\u2028\x1far"]),
        (LEXICON.replace("bar ", "bar(2) "), ["foo", "bar(2)"]),
        ("<unk> a |\n" + LEXICON + LEXICON, ["foo", "bar"]),
    ],
)
def test_ctc_decoder_reads_lexicon_verbatim(write_file, lexicon, words):
    assert assert_best_matches_stock(write_file("lexicon.txt", lexicon), TOKENS).words == words


@pytest.mark.peer
@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": np.int64(9), "lm_weight": np.float32(0.5), "log_add": 0},
        {"beam_size": torch.tensor(9), "word_score": torch.tensor([0.5])},
        {"beam_size_token": 1000, "nbest": 10**6, "beam_threshold": math.inf},
        {"unk_score": -1e30, "unk_word": "<UNK>"},
    ],
)
def test_ctc_decoder_accepts_array_and_out_of_range_options(write_file, options):
    assert assert_best_matches_stock(
        write_file("lexicon.txt", LEXICON), TOKENS, **options
    ).words == ["foo", "bar"]


@pytest.mark.peer
@pytest.mark.parametrize("lengths", [[5], [[5]], [5.8]])
def test_call_accepts_column_and_fractional_lengths(write_file, lengths):
    call_args = EMISSIONS, torch.tensor(lengths)
    assert assert_best_matches_stock(
        write_file("lexicon.txt", LEXICON), TOKENS, call_args=call_args
    ).words == ["foo"]


@pytest.mark.peer
def test_ctc_decoder_warns_if_lm_and_lexicon_mismatch(write_file, write_lm, caplog):
    files = write_file("lexicon.txt", LEXICON), TOKENS, write_lm(["FOO", "BAR"])
    assert assert_best_matches_stock(*files, lm_weight=0.1).words == ["foo", "bar"]
    assert len(caplog.records) == 1 and "letter case" in caplog.text


@pytest.mark.parametrize("words", [["foo", "bar", "foobar"], ["xyz", "zzz"]])
@pytest.mark.parametrize("separator", ["|", "x"])
def test_ctc_decoder_accepts_word_lm_without_lexicon(write_lm, words, separator):
    names = ["-", separator, *TOKENS[2:]]
    decoder = ctc_decoder(None, names, write_lm(words), lm_weight=0.1, sil_token=separator)
    text = "".join(decoder.idxs_to_tokens(decoder(EMISSIONS)[0][0].tokens))
    assert text.replace(separator, " ").split() == ["foo", "bar"]


SUSPICIOUS_EMISSIONS = {
    "8 columns for 7 tokens": torch.nn.functional.pad(EMISSIONS, (0, 1), value=-9.0),
    "probabilities": EMISSIONS.exp(),
}


@pytest.mark.peer
@pytest.mark.parametrize("warning", SUSPICIOUS_EMISSIONS)
def test_ctc_decoder_warns_once_on_suspicious_emissions(write_file, caplog, warning):
    emissions, lexicon = SUSPICIOUS_EMISSIONS[warning], write_file("lexicon.txt", LEXICON)
    best = assert_best_matches_stock(lexicon, TOKENS, call_args=[emissions])
    assert best.words == ["foo", "bar"]

    caplog.clear()
    decoder = ctc_decoder(lexicon, TOKENS)
    assert [h[0].score for h in decoder(emissions.repeat(3, 1, 1))] == [best.score] * 3
    decoder.decode_begin()
    for chunk in emissions[0].split(3):
        decoder.decode_step(chunk)
    decoder.decode_end()
    assert decoder.get_final_hypothesis()[0].score == best.score
    assert len(caplog.records) == 1 and warning in caplog.text


@pytest.mark.parametrize("warning", SUSPICIOUS_EMISSIONS)
def test_cuda_ctc_decoder_accepts_emissions_that_decoder_rejects(caplog, warning):
    decoder = cuda_ctc_decoder(TOKENS)
    assert decoder(SUSPICIOUS_EMISSIONS[warning])[0][0].words and warning in caplog.text
    with pytest.raises(ValueError, match=r"columns|probabilities"):
        fltop.Decoder(TOKENS).decode(SUSPICIOUS_EMISSIONS[warning][0])


@pytest.mark.parametrize(
    ("call_args", "message"),
    [
        ([EMISSIONS[..., :6]], "6 columns"),
        ([EMISSIONS * math.nan], "NaN"),
        ([EMISSIONS, torch.tensor([11])], "has 10 frames"),
        ([EMISSIONS, torch.tensor([0.5])], "count frames"),
    ],
)
def test_call_rejects_invalid_emissions_and_lengths(call_args, message):
    with pytest.raises(ValueError, match=message):
        ctc_decoder(None, TOKENS)(*call_args)


def describe_dictionary(dictionary, names):
    entries = [dictionary.get_entry(index) for index in range(dictionary.index_size())]
    return entries, dictionary.entry_size(), [dictionary.get_index(name) for name in names]


@pytest.mark.peer
@pytest.mark.parametrize("lm_dict_text", [None, "|\nbar BAR\nfoobar\nx\xa0y\nfoo\na-b\n<unk>\n"])
def test_tokens_dict_and_word_dict_match_stock(write_file, tmp_path, lm_dict_text):
    tokens = write_file("tokens.txt", "-\n| <sp>\nf F\no O 0\nb\na\nr\n")
    lexicon = write_file("lexicon.txt", f"x\xa0y F O <sp>\n<unk> a\na-b a - b |\n{LEXICON}")
    arguments = lexicon, tokens, None, lm_dict_text and write_file("words.txt", lm_dict_text)
    decoder, stock_decoder = ctc_decoder(*arguments), stock.ctc_decoder(*arguments)
    (tmp_path / "lexicon.txt").unlink()
    decoder = pickle.loads(pickle.dumps(decoder))
    for name, names in ("tokens_dict", ["F", "0", "<sp>", "r"]), ("word_dict", ["BAR", "x\xa0y"]):
        expected = describe_dictionary(getattr(stock_decoder, name), names)
        assert describe_dictionary(getattr(decoder, name), names) == expected


@pytest.mark.peer
@pytest.mark.parametrize("method", ["_get_tokens", "_get_timesteps"])
def test_substitute_decoder_collapses_alignments_like_stock(method):
    decoder, stock_decoder = object.__new__(substitutes.CTCDecoder), stock.ctc_decoder(None, TOKENS)
    decoder.blank = stock_decoder.blank
    for alignment in torch.from_numpy(np.random.default_rng(0).integers(3, size=(20, 6))):
        expected = getattr(stock_decoder, method)(alignment)
        torch.testing.assert_close(getattr(decoder, method)(alignment), expected)


@pytest.mark.parametrize("text", ["- 90\na 12\nb 7\n", "-\t0\na\t-1.5\nb\t-2\n", "-\na\na\n"])
def test_cuda_ctc_decoder_reads_first_field_of_token_file(write_file, text):
    names = [line.split()[0] for line in text.splitlines()]
    best = cuda_ctc_decoder(write_file("tokens.txt", text))(torch.eye(3)[None, [2, 0, 1]] * 9 - 9)[
        0
    ][0]
    assert (best.tokens.tolist(), best.words) == ([2, 1], [names[2], names[1]])
