"""Both factories accept the options that `Decoder` has beyond torchaudio's."""

import pickle

import numpy as np
import pytest
import torch

from fltop.torchaudio import ctc_decoder, cuda_ctc_decoder
from reference import BackoffLM

TOKENS = ["-", "|", "a", "c", "o", "t"]
CAT = torch.tensor(np.eye(6)[[3, 4, 5]] * 0.6 + np.eye(6)[[3, 2, 5]] * 0.4 + 1e-9).log()[None]
FACTORIES = [
    lambda lexicon=None, **options: ctc_decoder(lexicon, TOKENS, **options),
    lambda **options: cuda_ctc_decoder(TOKENS, **options),
]


def decode_text(decoder):
    return "".join(TOKENS[token] for token in decoder(CAT)[0][0].tokens).strip("|")


@pytest.mark.parametrize("build_decoder", FACTORIES)
def test_hotwords_change_best_hypothesis(build_decoder):
    assert [decode_text(build_decoder()), decode_text(build_decoder(hotwords=["cat"]))] == [
        "cot",
        "cat",
    ]
    assert decode_text(build_decoder(hotwords=["cat"], hotword_weight=0.1)) == "cot"
    decoder = build_decoder(lexicon={"cot": [list("cot|")]}, hotwords=["cat"])
    assert pickle.loads(pickle.dumps(decoder))(CAT)[0][0].words == ["cat"]


@pytest.mark.parametrize("build_decoder", FACTORIES)
def test_word_lm_without_lexicon_fills_words(build_decoder, tmp_path):
    lm = BackoffLM(np.random.default_rng(0), ["cat", "cot", "tot"], 1)
    lm.ngrams |= {("cat",): (-1, 0), ("cot",): (-4, 0), ("<unk>",): (-5, 0)}
    decoder = build_decoder(lm=lm.write(tmp_path / "lm.arpa"))
    assert (decode_text(decoder), decoder(CAT)[0][0].words) == ("cat", ["cat"])
