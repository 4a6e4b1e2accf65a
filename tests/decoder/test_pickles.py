import pickle
from pathlib import Path

import pytest

import fltop
from fltop.runtime.pickles import compute_source_digest
from reference import make_peaked_emissions

STORED_DIRECTORY = Path(__file__).with_name("stored")  # Written by version 0.1.0.
TOKENS = ["-", "|", "a", "b"]


def test_results_pickled_by_version_0_1_0_load():
    stored = pickle.loads((STORED_DIRECTORY / "results-0.1.0.pickle").read_bytes())
    best, word = stored["hypotheses"][0], fltop.Word("aa", 0, 4, pytest.approx(0.9697, abs=1e-4))
    assert isinstance(best, fltop.Hypothesis) and isinstance(stored["update"], fltop.Update)
    assert (best.text, best.tokens, round(best.score, 3)) == ("aa b", [2, 2, 1, 3], -0.183)
    assert best.words[0] == stored["word"] == stored["update"].tail[0] == word


def test_pickled_hypothesis_has_all_fields_and_no_internal_module_path():
    [best] = fltop.Decoder(TOKENS).decode(make_peaked_emissions(TOKENS, "a | b"))
    stored = pickle.dumps(best)
    assert b"fltop." not in stored
    loaded = pickle.loads(stored)
    assert (loaded, loaded.acoustic_score, loaded.lm_score) == (best, best.score, 0)


def test_decoder_pickled_by_another_version_is_rejected():
    current = pickle.dumps(fltop.Decoder(TOKENS))
    other_version = current.replace(
        compute_source_digest().encode(), compute_source_digest().encode()[::-1]
    )
    for stored in other_version, (STORED_DIRECTORY / "decoder-0.1.0.pickle").read_bytes():
        with pytest.raises(pickle.UnpicklingError, match="another version of fltop"):
            pickle.loads(stored)
