"""Programs for torchaudio's decoder, in an environment without flashlight."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fltop.torchaudio import substitutes

PROGRAM = """
import pickle, torch
from {module} import (
    CTCDecoder, CTCDecoderLM, CTCDecoderLMState, CTCHypothesis, ctc_decoder,
    download_pretrained_files,
)

class OneWordLM(CTCDecoderLM):
    def __init__(self):
        CTCDecoderLM.__init__(self)
        self.preferred_index = None

    def start(self, start_with_nothing):
        return CTCDecoderLMState()

    def score(self, state, index):
        return state.child(index), 0.0 if index == self.preferred_index else -5.0

    def finish(self, state):
        return state.child(-1), 0.0

files = download_pretrained_files("librispeech")
lm = OneWordLM()
decoder = ctc_decoder(files.lexicon, files.tokens, lm)
lm.preferred_index = decoder.word_dict.get_index("b")
emissions = torch.tensor([[[0.01, 0.01, 0.6, 0.38], [0.01, 0.97, 0.01, 0.01]]]).log()
best = pickle.loads(pickle.dumps(decoder(emissions)[0][0]))
assert isinstance(decoder, CTCDecoder) and isinstance(best, CTCHypothesis) and files.lm is None
tokens = decoder.idxs_to_tokens(best.tokens)
print(best.words, tokens, best.timesteps.tolist(), round(best.score, 3))
"""
EXPECTED = "['b'] ['|', 'b', '|'] [0, 1, 2] -0.998\n"
STOCK_PROGRAM = PROGRAM.format(module="torchaudio.models.decoder")
LAUNCH_METHODS = {
    "one import": ([], PROGRAM.format(module="fltop.torchaudio")),
    "install": ([], "import fltop.torchaudio; fltop.torchaudio.install()" + STOCK_PROGRAM),
    "fltop run": (["-m", "fltop", "run"], STOCK_PROGRAM),
}


@pytest.fixture
def run_program(tmp_path):
    assets = tmp_path / "hub/torchaudio/decoder-assets/librispeech"
    assets.mkdir(parents=True)
    (assets / "tokens.txt").write_text("-\n|\na\nb\n")
    (assets / "lexicon.txt").write_text("a a |\nb b |\n")

    def run_program(options, program, environment):
        (tmp_path / "program.py").write_text(program)
        command = [sys.executable, *options, tmp_path / "program.py"]
        environment = environment | {"TORCH_HOME": str(tmp_path)}
        return subprocess.check_output(command, env=environment, text=True)

    return run_program


@pytest.mark.parametrize("launch_method", LAUNCH_METHODS)
def test_program_with_custom_lm_runs_without_flashlight(
    run_program, without_flashlight, launch_method
):
    assert run_program(*LAUNCH_METHODS[launch_method], without_flashlight) == EXPECTED


@pytest.mark.peer
def test_program_prints_expected_output_with_stock_decoder(run_program):
    assert run_program([], STOCK_PROGRAM, os.environ) == EXPECTED


@pytest.mark.peer
@pytest.mark.parametrize("model", ["librispeech", "librispeech-3-gram", "librispeech-4-gram"])
def test_download_pretrained_files_uses_torchaudio_cache(model, tmp_path, monkeypatch):
    from torchaudio.models.decoder import download_pretrained_files

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assets = tmp_path / "hub/torchaudio/decoder-assets" / model
    assets.mkdir(parents=True)
    for name in "lexicon.txt", "tokens.txt", "lm.bin":
        (assets / name).touch()
    actual = substitutes.download_pretrained_files(model)
    assert actual._asdict() == download_pretrained_files(model)._asdict()


def test_substitutes_reject_unknown_model_and_direct_construction():
    with pytest.raises(ValueError, match="choose one of librispeech"):
        substitutes.download_pretrained_files("librispeech-5-gram")
    with pytest.raises(TypeError, match="call ctc_decoder"):
        substitutes.CTCDecoder(nbest=1)


entries, indices = st.sampled_from("abcde"), st.integers(0, 5)
CALLS = st.one_of(
    st.tuples(st.sampled_from(["get_index", "contains"]), entries),
    st.tuples(st.sampled_from(["get_entry", "set_default_index"]), indices),
    st.tuples(st.just("add_entry"), entries) | st.tuples(st.just("add_entry"), entries, indices),
    st.tuples(st.just("map_entries_to_indices"), st.lists(entries, max_size=2)),
    st.tuples(st.just("map_indices_to_entries"), st.lists(indices, max_size=2)),
    st.tuples(st.sampled_from(["entry_size", "index_size", "is_contiguous"])),
)


@pytest.mark.peer
@given(st.lists(CALLS, min_size=5))
def test_substitute_dictionary_matches_flashlight(calls):
    from flashlight.lib.text.dictionary import Dictionary

    def call_method(dictionary, method, *arguments):
        try:
            return getattr(dictionary, method)(*arguments)
        except ValueError:
            return ValueError

    substitute, stock = substitutes.Dictionary(["a", "b"]), Dictionary(["a", "b"])
    assert [call_method(substitute, *call) for call in calls] == [
        call_method(stock, *call) for call in calls
    ]
