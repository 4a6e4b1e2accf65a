"""The plugin and its substitute classes have the public names of torchaudio and flashlight."""

import importlib
import inspect

import pytest

import fltop.torchaudio
from fltop.torchaudio import substitutes
from public_names import list_missing_names

pytestmark = pytest.mark.peer


def test_module_has_all_public_names_and_parameters_of_torchaudio():
    stock = importlib.import_module("torchaudio.models.decoder")
    assert set(stock.__all__) <= set(fltop.torchaudio.__all__)
    expected = list(inspect.signature(stock.ctc_decoder).parameters)
    assert (
        list(inspect.signature(fltop.torchaudio.ctc_decoder).parameters)[: len(expected)]
        == expected
    )


def test_decoder_and_substitutes_have_all_public_names_of_originals():
    stock = importlib.import_module("torchaudio.models.decoder")
    stock_decoder = stock.ctc_decoder(None, ["-", "|", "a"])
    decoder = fltop.torchaudio.ctc_decoder(None, ["-", "|", "a"])
    attributes = {name for name in dir(stock_decoder) if not name.startswith("_")}
    # `decoder` is flashlight's search object itself.
    assert attributes - {*vars(decoder), *vars(type(decoder))} == {"decoder"}
    assert list_missing_names(substitutes.Dictionary, type(stock_decoder.tokens_dict)) == []
    for name in "CTCHypothesis", "CTCDecoderLM", "CTCDecoderLMState":
        assert list_missing_names(getattr(substitutes, name), getattr(stock, name)) == []
