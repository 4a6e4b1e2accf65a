"""fltop's `FasterDecoder`, compared with kaldi-decoder's."""

import subprocess
import sys

import kaldi_decoder
import kaldifst
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kaldi_decoder import FasterDecoderOptions

import fltop.kaldi
from fltop.evaluation.wer import count_errors
from fltop.files.graphs import read_word_table
from fltop.kaldi import DecodableCtc, FasterDecoder
from fltop.kaldi.graphs import index_fst
from graphs import compile_fst, make_random_emissions, make_random_fst
from public_names import list_missing_names

WIDE_BEAM = FasterDecoderOptions(beam=1e4)
NO_PRUNING = {"top_n": None, "relative_threshold": 0}


def get_best_path(decoder, *options):
    """Return the best path's input labels, output labels, graph cost and acoustic cost."""
    ok, lattice = decoder.get_best_path(*options)
    is_linear, inputs, outputs, weight = kaldifst.get_linear_symbol_sequence(lattice)
    assert ok and is_linear
    return inputs, outputs, weight.value1, weight.value2


def run_decoder(decoder, emissions):
    decoder.decode(DecodableCtc(emissions))
    return decoder


@settings(max_examples=100)
@given(seed=st.integers(0, 2**32), length=st.integers(1, 25), use_final_probs=st.booleans())
def test_best_path_matches_kaldi_with_wide_beam(seed, length, use_final_probs):
    fst, emissions = make_random_fst(seed), make_random_emissions(seed, length)
    stock_decoder = run_decoder(kaldi_decoder.FasterDecoder(fst, WIDE_BEAM), emissions)
    decoder = run_decoder(FasterDecoder(fst, WIDE_BEAM, **NO_PRUNING), emissions)
    actual, expected = (
        get_best_path(decoder, use_final_probs),
        get_best_path(stock_decoder, use_final_probs),
    )
    assert decoder.reached_final() == stock_decoder.reached_final()
    assert (actual[0], sorted(actual[1])) == (expected[0], sorted(expected[1]))  # Cycles may tie.
    assert actual[2:] == pytest.approx(expected[2:], abs=1e-3)


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), chunk_size=st.integers(1, 7))
def test_advance_decoding_matches_decode_with_exact_acoustic_cost(seed, chunk_size):
    fst, emissions = make_random_fst(seed), make_random_emissions(seed, 30)
    decoder = FasterDecoder(kaldifst.StdConstFst(fst), FasterDecoderOptions())
    expected = get_best_path(run_decoder(decoder, emissions))
    assert expected[3] == pytest.approx(
        -emissions[range(30), np.array(expected[0]) - 1].sum(), 1e-3
    )
    decoder.init_decoding()
    for start in range(0, 30, chunk_size):
        chunk = DecodableCtc(emissions[start : start + chunk_size], start)
        decoder.advance_decoding(chunk, 1)
        assert decoder.num_frames_decoded() == len(get_best_path(decoder)[0]) == start + 1
        decoder.advance_decoding(chunk)
    assert get_best_path(decoder) == expected


def test_wer_is_close_to_kaldi_wer(hlg_fst, utterances):
    emissions, references = (part[:30] for part in utterances("wav2vec2", "dev-clean"))
    path, options = hlg_fst("wav2vec2"), FasterDecoderOptions(max_active=3000)
    fst, words = kaldifst.StdVectorFst.read(str(path)), read_word_table(path.with_name("words.txt"))

    def compute_wer(decoder_class):
        paths = [
            get_best_path(run_decoder(decoder_class(fst, options), utterance))
            for utterance in emissions
        ]
        hypotheses = [" ".join(map(words.get, path[1])) for path in paths]
        return count_errors(references, hypotheses).percent

    assert compute_wer(FasterDecoder) <= compute_wer(kaldi_decoder.FasterDecoder) + 1 < 40


def test_decode_accepts_stock_decodable():
    fst, emissions = make_random_fst(0), make_random_emissions(0, 10)
    decoder = FasterDecoder(fst, WIDE_BEAM)
    decoder.decode(kaldi_decoder.DecodableCtc(emissions))
    assert get_best_path(decoder) == get_best_path(
        run_decoder(FasterDecoder(fst, WIDE_BEAM), emissions)
    )


@pytest.mark.parametrize("decoder_class", [FasterDecoder, kaldi_decoder.FasterDecoder])
def test_reached_final_and_partial_paths_match_kaldi(decoder_class):
    fst = compile_fst("0 1 2 1\n1 2 3 2\n2")
    decoder = run_decoder(decoder_class(fst, WIDE_BEAM), make_random_emissions(0, 1))
    assert not decoder.reached_final() and get_best_path(decoder)[:2] == ([2], [1])
    assert run_decoder(decoder, make_random_emissions(0, 2)).reached_final()
    assert not run_decoder(decoder, make_random_emissions(0, 3)).reached_final()
    assert not decoder.get_best_path()[0]


def set_arc_weight(fst):
    for arc in kaldifst.ArcIterator(fst, 1):
        arc.weight = kaldifst.TropicalWeight(arc.weight.value + 1)


def add_arc_and_index_shallow_copy(fst):
    fst.add_arc(1, kaldifst.StdArc(2, 9, 0, 2))
    FasterDecoder(fst.copy(), WIDE_BEAM)


@pytest.mark.parametrize(
    "modify_graph",
    [
        lambda fst: fst.add_arc(1, kaldifst.StdArc(2, 9, 0, 2)),
        lambda fst: fst.delete_arcs(1, 1),
        lambda fst: fst.set_final(2, 5.0),
        lambda fst: fst.delete_states([2]),
        lambda fst: setattr(fst, "start", 1),
        kaldifst.invert,
        kaldifst.minimize,
        set_arc_weight,
        add_arc_and_index_shallow_copy,
    ],
)
def test_old_and_new_decoders_follow_modified_graph(modify_graph):
    chain = "".join(f"{state} {state + 1} 1 1\n" for state in range(2, 9))
    fst = compile_fst(f"0 1 2 1\n1 3 1 2 3\n1 2 2 3 2\n{chain}2 1\n9")
    emissions = np.float32([[-0.5, -1, -2], [-0.25, -1, -2]])

    def format_best_path(decoder):
        return str(run_decoder(decoder, emissions).get_best_path()[1])

    old_decoder = FasterDecoder(fst, WIDE_BEAM)
    old_path = format_best_path(old_decoder)
    modify_graph(fst)
    expected = format_best_path(FasterDecoder(kaldifst.StdVectorFst(fst), WIDE_BEAM))
    assert format_best_path(FasterDecoder(fst, WIDE_BEAM)) == expected != old_path
    assert format_best_path(old_decoder) == expected


@pytest.mark.parametrize("fst_class", [kaldifst.StdVectorFst, kaldifst.StdConstFst])
def test_index_is_reused_until_an_arc_is_written(fst_class, tmp_path):
    fst, path = fst_class(make_random_fst(0)), tmp_path / "graph.fst"
    fst.write(str(path))
    expected_bytes, index = path.read_bytes(), index_fst(fst)
    fst.write(str(path))
    run_decoder(kaldi_decoder.FasterDecoder(fst, WIDE_BEAM), make_random_emissions(0, 3))
    assert index_fst(fst) is index and path.read_bytes() == expected_bytes
    kaldifst.ArcIterator(fst, 0).value.olabel = 99
    assert 99 in index_fst(fst).output_labels


def test_module_has_all_public_names_of_kaldi_decoder():
    assert list_missing_names(fltop.kaldi, kaldi_decoder) == []


def test_decodable_accepts_old_and_new_keyword():
    emissions = make_random_emissions(0, 3)
    for decodable in DecodableCtc(feats=emissions), DecodableCtc(log_probs=emissions):
        assert decodable.log_likelihood(2, 1) == np.float32(emissions[2, 0])
    with pytest.raises(TypeError, match="exactly one"):
        DecodableCtc(emissions, log_probs=emissions)


def test_faster_decoder_rejects_invalid_input():
    decoder, emissions = FasterDecoder(make_random_fst(0), WIDE_BEAM), make_random_emissions(0, 3)
    with pytest.raises(ValueError, match="init_decoding"):
        decoder.advance_decoding(DecodableCtc(emissions))
    with pytest.raises(ValueError, match="only 4 columns"):
        decoder.decode(DecodableCtc(emissions[:, :4]))
    with pytest.raises(ValueError, match="the next frame is 0"):
        decoder.decode(DecodableCtc(emissions, 5))
    with pytest.raises(ValueError, match="an FST of kaldifst"):
        FasterDecoder("HLG.fst", WIDE_BEAM)
    with pytest.raises(ValueError, match="accepts nothing"):
        FasterDecoder(kaldifst.StdVectorFst(), WIDE_BEAM)


# In the style of an icefall script. Token 2 is pruned by `top_n=1`.
SCRIPT = """
import kaldifst, numpy as np
from kaldi_decoder import DecodableCtc, FasterDecoder, FasterDecoderOptions
graph = kaldifst.compile("0 0 1 0\\n0 0 2 1 3\\n0 0 3 2\\n0", acceptor=False)
decoder = FasterDecoder(graph, FasterDecoderOptions(max_active=3000))
decoder.decode(DecodableCtc(np.float32([[-9, -0.3, -1.3]])))
print(decoder.reached_final(), kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2])
"""


def test_install_prunes_only_within_block(capsys):
    with fltop.kaldi.install(top_n=1, strict_pruning=True):
        exec(SCRIPT, {})
    exec(SCRIPT, {})
    assert capsys.readouterr().out == "True [1]\nTrue [2]\n"


@pytest.mark.parametrize("first_line", ["", "from fltop.kaldi import DecodableCtc"])
def test_fltop_run_patches_faster_decoder(tmp_path, first_line):
    (tmp_path / "decode.py").write_text(first_line + SCRIPT)
    command = [
        sys.executable,
        "-m",
        "fltop",
        "run",
        "--top-n",
        "1",
        "--strict-pruning",
        tmp_path / "decode.py",
    ]
    process = subprocess.run(command, text=True, capture_output=True, check=True)
    assert process.stdout == "True [1]\n"
    assert "FasterDecoder and decoded 1 frame" in process.stderr
