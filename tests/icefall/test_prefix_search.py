"""The prefix searches, against sums over all alignments.

icefall cannot be installed from PyPI, so its context graph and LMs are replaced by small fakes.
"""

import itertools
import math
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.icefall import (
    ctc_prefix_beam_search,
    ctc_prefix_beam_search_attention_decoder_rescoring,
    ctc_prefix_beam_search_shallow_fussion,
)

VOCAB_SIZE, LENGTHS = 4, torch.tensor([5, 3, 0])
WIDE_BEAM = {"beam": 400, "relative_threshold": 0}
seeds = st.integers(0, 2**32)


def make_ctc_output(seed):
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randn(3, 5, VOCAB_SIZE, generator=generator)).log_softmax(-1)


def score_all_transcripts(output, blank=0):
    """Yield, for each utterance, the log-probability of every transcript."""
    for rows, length in zip(output.tolist(), LENGTHS.tolist(), strict=True):
        totals = defaultdict(float)
        for path in itertools.product(range(VOCAB_SIZE), repeat=length):
            tokens = tuple(token for token, _ in itertools.groupby(path) if token != blank)
            totals[tokens] += math.exp(sum(row[t] for row, t in zip(rows, path, strict=False)))
        yield {tokens: math.log(total) for tokens, total in totals.items()}


def find_best_transcripts(output, compute_bonus):
    return [
        list(max(scores, key=lambda ys: scores[ys] + compute_bonus(ys)))
        for scores in score_all_transcripts(output)
    ]


@settings(max_examples=20)
@given(seed=seeds, blank=st.sampled_from([0, 3]))
def test_prefix_search_with_wide_beam_sums_over_all_alignments(seed, blank):
    output = make_ctc_output(seed)
    nbests = ctc_prefix_beam_search(output, LENGTHS, 400, blank, None, True)
    best = ctc_prefix_beam_search(output, LENGTHS, blank_id=blank, **WIDE_BEAM)
    for nbest, ys, expected in zip(nbests, best, score_all_transcripts(output, blank), strict=True):
        assert {hyp.key: hyp.log_prob.item() for hyp in nbest} == pytest.approx(expected, abs=1e-4)
        assert ys == nbest.get_most_probable().ys == list(max(expected, key=expected.get))


def test_nbest_lists_are_full_and_agree_with_pruned_search(utterances):
    rows = [torch.from_numpy(utterance) for utterance in utterances("parakeet", "dev-other")[0]]
    inputs = torch.nn.utils.rnn.pad_sequence(rows, True), torch.tensor(list(map(len, rows)))
    best = ctc_prefix_beam_search(*inputs, blank_id=1024)
    nbests = ctc_prefix_beam_search(*inputs, blank_id=1024, return_nbest=True)
    assert {len(nbest) for nbest in nbests} == {4}
    assert (
        sum(ys != nbest.get_most_probable().ys for ys, nbest in zip(best, nbests, strict=True)) <= 1
    )


def test_hypothesis_list_supports_topk_filter_add_and_remove():
    nbest = ctc_prefix_beam_search(make_ctc_output(0), LENGTHS, return_nbest=True)[0]
    first, second, *_ = nbest
    assert first.tot_score.shape == (1,) and len(first.timestamp) == len(first.ys)
    assert list(nbest.topk(2)) == [first, second]
    assert list(nbest.filter(second.tot_score)) == [first]
    old_log_prob = second.log_prob
    nbest.add(second.clone())
    assert nbest[second.key].log_prob.item() == pytest.approx(old_log_prob.item() + math.log(2))
    nbest.remove(first)
    assert first.key not in nbest and len(nbest.data) == 3


class FakeContextGraph:
    """A context graph of two different tokens, each of which adds `bonus`."""

    def __init__(self, phrase, bonus):
        self.states = []
        for depth in 2, 1, 0:
            children = {phrase[depth]: self.states[0]} if depth < 2 else {}
            self.states.insert(0, type("State", (), {"next": children})())
            vars(self.states[0]).update(node_score=depth * bonus, output_score=0)
        self.root = self.states[0]
        self.states[2].output_score = 2 * bonus

    def forward_one_step(self, state, token):
        next_state = state.next.get(token) or self.root.next.get(token, self.root)
        return next_state.node_score - state.node_score + next_state.output_score, next_state, None

    def finalize(self, state):
        return -state.node_score, self.root


class FakeNgramLm:
    """State `t` follows token `t`. Every token also has a second arc of higher cost."""

    lm = SimpleNamespace(start=2)

    def __init__(self, seed):
        self.costs = np.random.default_rng(seed).uniform(0, 4, (VOCAB_SIZE, VOCAB_SIZE))

    def get_next_state_and_cost(self, state, label):
        return [label, label], [self.costs[state, label] + 1, self.costs[state, label]]


class FakeLmScorer(torch.nn.Module):
    lm_scale = 2.0

    def __init__(self, seed, lm_type):
        super().__init__()
        torch.manual_seed(seed)
        self.lm_type, self.embed = lm_type, torch.nn.Embedding(VOCAB_SIZE, 8)
        self.rnn = torch.nn.LSTM(8, VOCAB_SIZE, 2, batch_first=True)

    def score_token(self, x, x_lens, state=None):
        assert self.lm_type != "rnn" or x.shape[1] == 1
        output, state = self.rnn(self.embed(x), state)
        scores = (20 * output[range(len(x)), x_lens - 1]).log_softmax(-1)
        return scores, state if self.lm_type == "rnn" else None

    def score_sentence(self, tokens):
        scores = (20 * self.rnn(self.embed(torch.tensor([1, *tokens])))[0]).log_softmax(-1)
        return scores[list(range(len(tokens))), list(tokens)].sum().item()


@settings(max_examples=12)
@given(seed=seeds, lm_type=st.sampled_from(["rnn", "transformer", None]))
def test_shallow_fusion_adds_context_lodr_and_neural_lm_scores(seed, lm_type):
    output, bigram, scorer = (
        make_ctc_output(seed),
        FakeNgramLm(seed),
        lm_type and FakeLmScorer(seed, lm_type),
    )

    def compute_bonus(tokens):
        total = 3.0 * list(itertools.pairwise(tokens)).count((2, 3))
        total += 0.5 * sum(bigram.costs[pair] for pair in itertools.pairwise([2, *tokens]))
        return total + (scorer.lm_scale * scorer.score_sentence(tokens) if scorer else 0)

    models = {
        "LODR_lm": bigram,
        "LODR_lm_scale": -0.5,
        "context_graph": FakeContextGraph((2, 3), 1.5),
    }
    actual = ctc_prefix_beam_search_shallow_fussion(
        output, LENGTHS, NNLM=scorer, **models, **WIDE_BEAM
    )
    assert actual == find_best_transcripts(output, compute_bonus)


def test_context_graph_lowers_default_pruning_threshold():
    output = torch.tensor([[[-20, -20, 0, -20], [-20, 0, -20, -9.0]]])
    search = ctc_prefix_beam_search_shallow_fussion
    assert search(output, torch.tensor([2])) == [[2, 1]]
    assert search(output, torch.tensor([2]), context_graph=FakeContextGraph((2, 3), 5)) == [[2, 3]]


def test_attention_rescoring_returns_best_transcript_per_scale():
    output, encoder_out = make_ctc_output(1), torch.arange(3.0)[:, None, None].repeat(1, 5, 2)

    def nll(encoder_out, encoder_out_lens, token_ids):
        assert torch.equal(encoder_out_lens, LENGTHS[encoder_out[:, 0, 0].long()])
        return torch.tensor([[len(ys), ys.count(1)] for ys in token_ids], dtype=torch.float32)

    inputs = output, SimpleNamespace(nll=nll), encoder_out, LENGTHS, 400
    actual = ctc_prefix_beam_search_attention_decoder_rescoring(*inputs)
    assert len(actual) == 28 and actual["attention_scale_0.01"] != actual["attention_scale_9.0"]
    for name, ids in actual.items():
        scale = float(name.removeprefix("attention_scale_"))
        assert ids == find_best_transcripts(
            output, lambda ys, scale=scale: -scale * (len(ys) + ys.count(1))
        )
    single_scale = ctc_prefix_beam_search_attention_decoder_rescoring(*inputs, attention_scale=0.5)
    assert single_scale == {"attention_scale_0.5": actual["attention_scale_0.5"]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"beam": 0}, "beam"),
        ({"blank_id": 4}, "blank"),
        ({"ctc_output": make_ctc_output(0)[0]}, r"\(B, T, V\)"),
        ({"encoder_out_lens": LENGTHS + 1}, "has 5 frames"),
    ],
)
def test_prefix_search_rejects_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        ctc_prefix_beam_search(
            **{"ctc_output": make_ctc_output(0), "encoder_out_lens": LENGTHS} | overrides
        )


def test_fltop_run_patches_prefix_search(tmp_path):
    (tmp_path / "icefall").mkdir()
    (tmp_path / "icefall/__init__.py").write_text("from . import decode")
    (tmp_path / "icefall/decode.py").write_text("def ctc_prefix_beam_search(): ...")
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from icefall.decode import ctc_prefix_beam_search\n"
        "output, lengths = torch.eye(3)[None] * 9 - 9, torch.tensor([3])\n"
        "print(ctc_prefix_beam_search(ctc_output=output, encoder_out_lens=lengths))\n"
    )
    command = [sys.executable, "-m", "fltop", "run", tmp_path / "script.py"]
    process = subprocess.run(command, text=True, capture_output=True, check=True)
    assert process.stdout == "[[1, 2]]\n"
    assert "prefix searches and decoded 3 frames" in process.stderr
