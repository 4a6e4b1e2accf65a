import argparse
import subprocess
import sys

import pytest
import torch

import fltop.k2
import k2

# In the style of an icefall script. k2's modified topology is not arc-sorted.
SCRIPT = """
import k2, torch
nnet_output = torch.tensor([[[-1.0, 0, -2, -3]]], requires_grad=GRADIENTS)
dense = k2.DenseFsaVec(nnet_output, torch.tensor([[0, 0, 1]], dtype=torch.int32))
graph = k2.ctc_topo(3, modified=True)
lattice = k2.intersect_dense_pruned(
    graph, dense, search_beam=20, output_beam=8, min_active_states=30, max_active_states=10000
)
print(sorted(set(lattice.labels.tolist())))
"""
ALL_LABELS, PRUNED_LABELS = "[-1, 0, 1, 2, 3]\n", "[-1, 0, 1]\n"


def test_install_prunes_within_block_unless_gradients_are_required(capsys):
    with fltop.k2.install(top_n=1):
        exec(SCRIPT, {"GRADIENTS": False})
        exec(SCRIPT, {"GRADIENTS": True})
    exec(SCRIPT, {"GRADIENTS": False})
    assert capsys.readouterr().out == PRUNED_LABELS + ALL_LABELS + ALL_LABELS


@torch.no_grad()
def test_mmi_denominator_under_install_matches_k2():
    nnet_output = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    dense = k2.DenseFsaVec(nnet_output, torch.tensor([[0, 0, 9], [1, 0, 7]], dtype=torch.int32))
    arguments = k2.create_fsa_vec([k2.ctc_topo(3)]), dense, 20, 8, 30, 10000
    options = {"log_semiring": True, "use_double_scores": True}
    expected = k2.intersect_dense_pruned(*arguments)
    with fltop.k2.install(top_n=1):
        lattice = k2.intersect_dense_pruned(*arguments)
    assert lattice.num_arcs < expected.num_arcs
    assert torch.equal(lattice.get_tot_scores(**options), expected.get_tot_scores(**options))
    lattice.scores *= 0  # The total of a rescored lattice is the logarithm of its path count.
    assert lattice.get_tot_scores(**options).min() > 0


def test_install_patches_k2_get_lattice():
    # Only strict pruning removes tokens from the search of a graph this small.
    fltop.k2.install(relative_threshold=0.9, strict_pruning=True)
    try:
        nnet_output, length = torch.tensor([[[-1.0, 0, -2, -3]]]), torch.tensor([1])
        assert k2.get_lattice(nnet_output, length, k2.ctc_topo(3)).labels.max() == 1
    finally:
        fltop.k2.uninstall()
    assert k2.get_lattice(nnet_output, length, k2.ctc_topo(3)).labels.max() == 3


@pytest.mark.parametrize("first_line", ["", "from fltop.k2 import best_path"])
def test_fltop_run_patches_intersect_dense_pruned(tmp_path, first_line):
    (tmp_path / "decode.py").write_text(f"{first_line}\nGRADIENTS = False{SCRIPT}")
    command = [sys.executable, "-m", "fltop", "run", "--top-n", "1", tmp_path / "decode.py"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout == PRUNED_LABELS
    assert process.stderr.endswith("replaced k2.intersect_dense_pruned and decoded 1 frame\n")


def test_add_arguments_adds_pruning_flags_with_defaults():
    parser = argparse.ArgumentParser()
    fltop.k2.add_arguments(parser)
    defaults = {"top_n": 8, "relative_threshold": 0.001, "strict_pruning": False}
    assert vars(parser.parse_args([])) == defaults
    args = parser.parse_args(["--top-n", "all", "--relative-threshold", "0.01"])
    assert vars(args) == defaults | {"top_n": None, "relative_threshold": 0.01}
