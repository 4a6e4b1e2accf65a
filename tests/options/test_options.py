import argparse
import inspect
import pydoc

import numpy as np
import pytest

import fltop
from fltop.options import OPTIONS
from fltop.options.flags import add_flags, resolve_options

NAMES = ["<blk>", "|", "a", "c", "o", "t"]


def test_help_shows_default_and_description_of_each_option():
    parameters, text = inspect.signature(fltop.Decoder).parameters, pydoc.render_doc(fltop.Decoder)
    assert list(parameters)[:3] == ["tokens", "lm", "lexicon"]
    assert parameters["lm_weight"].default == 1 and parameters["blank"].default is None
    assert all(name in parameters and option.help in text for name, option in OPTIONS.items())


def test_flags_parse_to_option_types():
    add_flags(parser := argparse.ArgumentParser())
    flags = "--top-n ALL --beam-size 3 --lm-weight 2 --log-add --blank 0"
    args = parser.parse_args(flags.split())
    expected = {"top_n": None, "beam_size": 3, "lm_weight": 2.0, "log_add": True, "blank": "0"}
    assert resolve_options(args) == expected


@pytest.mark.parametrize("options", [{"log_add": "false"}, {"lm_weight": None}, {"nbest": 1.5}])
def test_decoder_and_with_options_reject_wrong_type(options):
    for build_decoder in (
        (lambda **keywords: fltop.Decoder(NAMES, **keywords)),
        fltop.Decoder(NAMES).with_options,
    ):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            build_decoder(**options)


def test_unknown_option_raises_type_error():
    with pytest.raises(TypeError, match="beam_width"):
        fltop.Decoder(NAMES, beam_width=3)


def test_with_options_applies_hotword_weight_to_unweighted_hotwords():
    emissions = np.log(np.eye(6)[[3, 4, 5]] * 0.6 + np.eye(6)[[3, 2, 5]] * 0.4 + 1e-9)
    for hotwords, text in (["cat"], "cat"), ({"cat": 0}, "cot"):
        decoder = fltop.Decoder(NAMES, hotwords=hotwords, hotword_weight=0)
        assert decoder.decode(emissions)[0].text == "cot"
        assert decoder.with_options(hotword_weight=9).decode(emissions)[0].text == text
