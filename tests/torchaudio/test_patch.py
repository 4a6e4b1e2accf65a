import pytest
import torch
from torchaudio.models import decoder as stock

import fltop.torchaudio

TOKENS = ["-", "|", "a", "b"]
EMISSIONS = torch.tensor([[[0.001, 0.009, 0.9, 0.09]]]).log()


def decode_nbest_texts(**options):
    decoder = stock.ctc_decoder(None, TOKENS, nbest=9, **options)
    return {"".join(decoder.idxs_to_tokens(h.tokens)).strip("|") for h in decoder(EMISSIONS)[0]}


def test_uninstall_restores_module_after_repeated_install():
    original = dict(vars(stock))
    fltop.torchaudio.install(top_n=3)
    fltop.torchaudio.install(relative_threshold=0.5)
    assert decode_nbest_texts() == {"a", ""}
    assert decode_nbest_texts(relative_threshold=0.01) == {"a", "b", ""}
    fltop.torchaudio.uninstall()
    assert vars(stock) == original
    assert stock.cuda_ctc_decoder.__module__.startswith("torchaudio")


def test_install_overrides_beam_size_token_only_if_top_n_is_set():
    with fltop.torchaudio.install():
        assert decode_nbest_texts(beam_size_token=1) == {"a", ""}
    with fltop.torchaudio.install(top_n=2):
        assert decode_nbest_texts(beam_size_token=1) == {"a", "b", ""}


def test_install_patches_cuda_ctc_decoder():
    with fltop.torchaudio.install(top_n=1):
        hypotheses = stock.cuda_ctc_decoder(TOKENS, 9)(EMISSIONS, torch.tensor([1]))[0]
    assert [hypothesis.words for hypothesis in hypotheses] == [["a"], []]


def test_install_with_invalid_option_patches_nothing():
    original = dict(vars(stock))
    with pytest.raises(ValueError, match="relative_threshold"):
        fltop.torchaudio.install(relative_threshold=7)
    assert vars(stock) == original
