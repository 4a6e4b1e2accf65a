import json
import math

import numpy as np
import pytest

from fltop import Decoder
from fltop.cli import main
from fltop.options import read_settings, write_settings
from reference import BackoffLM

NAMES = ["-", "|", "a", "b"]
LEXICON = {word: [[*word, "|"]] for word in ("a", "b", "ab", "abba")}
NOISE = np.random.default_rng(0).normal(0, 2, (60, 4))


def decode_noise(decoder):
    return [(hypothesis.text, hypothesis.score) for hypothesis in decoder.decode(NOISE)]


def test_decoder_arguments_override_settings_file(tmp_path):
    path = tmp_path / "settings.json"
    write_settings(path, {"word_score": 4.0, "top_n": 2})
    tuned = decode_noise(Decoder(NAMES, lexicon=LEXICON, settings=path))
    assert tuned == decode_noise(Decoder(NAMES, lexicon=LEXICON, word_score=4.0, top_n=2))
    # Even an argument that equals its default.
    overridden = decode_noise(Decoder(NAMES, lexicon=LEXICON, settings=path, word_score=0.0))
    assert overridden == decode_noise(Decoder(NAMES, lexicon=LEXICON, top_n=2)) != tuned


def test_decode_command_flags_override_settings_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens.txt").write_text("\n".join(NAMES))
    np.save("u.npy", NOISE)
    write_settings("settings.json", {"sil_score": -99.0})
    word_counts = []
    for flags in [], ["--sil-score", "0"]:
        main(["decode", "u.npy", "--tokens", "tokens.txt", "--settings", "settings.json", *flags])
        word_counts.append(len(capsys.readouterr().out.split()) - 1)
    assert word_counts[0] == 1 < word_counts[1]


def test_settings_file_is_strict_json_and_tolerates_bom_and_crlf(tmp_path):
    path = tmp_path / "settings.json"
    write_settings(path, {"top_n": None, "unk_score": -math.inf, "beam_threshold": math.inf})
    json.loads(path.read_text(), parse_constant=pytest.fail)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    expected_decoder = Decoder(NAMES, lexicon=LEXICON, top_n=None, beam_threshold=math.inf)
    assert decode_noise(Decoder(NAMES, lexicon=LEXICON, settings=path)) == decode_noise(
        expected_decoder
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ("[1]", "a JSON object"),
        ('{"top_n": 4}', '"version": 1'),
        ('{"version": 2}', "reads version 1, not 2"),
        ('{"version": 1, "lm": "x.arpa"}', "'lm' is not one of"),
        ('{"version": 1, "top_n": "4"}', "top_n must be"),
        ('{"version": 1, "top_n": 4, "top_n": 2}', "set twice"),
        ('{"version": 1, "log_add": "false"}', "True or False"),
        ('{"version": 1, "lm_weight": NaN}', "lm_weight must be"),
    ],
)
def test_read_settings_rejects_invalid_file_by_name(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        read_settings(tmp_path / "bad.json")


@pytest.mark.parametrize("lexicon", [LEXICON, None])
@pytest.mark.parametrize(
    "overrides",
    [
        {"top_n": 1},
        {"relative_threshold": 0.5},
        {"beam_size": 1},
        {"beam_threshold": 0.5},
        {"lm_weight": 3.0, "word_score": 2.0},
        {"log_add": True, "nbest": 3},
    ],
)
def test_with_options_equals_new_decoder(tmp_path, lexicon, overrides):
    lm = tmp_path / "lm.arpa"
    BackoffLM(np.random.default_rng(0), list(lexicon or NAMES[1:]), 2).write(lm)
    decoder = Decoder(NAMES, lm, lexicon)
    before = decode_noise(decoder)
    assert decode_noise(decoder.with_options(**overrides)) == decode_noise(
        Decoder(NAMES, lm, lexicon, **overrides)
    )
    assert decode_noise(decoder) == before != decode_noise(decoder.with_options(**overrides))
