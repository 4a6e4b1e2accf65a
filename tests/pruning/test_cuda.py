"""The kernel and torch's operations against the CPU's pruner.

Without a GPU they read CPU tensors, the kernel in Triton's interpreter.
"""

import itertools
import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fltop
from fltop.decoder.lattices import GraphSearchConfig, decode_lattices, index_graphs
from fltop.options import PruningRule
from fltop.pruning import cuda, make_batch, prune_batch
from fltop.pruning.emissions import CudaBatch
from fltop.pruning.restoration import fetch_missing_rows, is_row_missing, restore_pruned_tokens
from fltop.runtime.jit import kernel
from reference import list_sparse_frames, prune_frames

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's NumPy.
    pytest.mark.filterwarnings("error:fltop prunes with torch"),
]
with_both_backends = pytest.mark.usefixtures("backend")

make_strict_rule = partial(
    PruningRule, strict_pruning=True
)  # The kernel then applies the rule itself.


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setattr(cuda, "_triton_failed", request.param == "torch")
    monkeypatch.setattr(cuda, "_MAX_BLOCK_SCORES", 2000)


def prune_cuda_batch(emissions, rule, blank=0, lengths=None):
    emissions = emissions.to(DEVICE)
    return prune_batch(CudaBatch(emissions, lengths, emissions.shape[-1]), rule, blank)


def prune_cpu_batch(emissions, rule, blank=0, lengths=None):
    return prune_batch(make_batch(emissions.cpu(), lengths), rule, blank)


def make_tied_logits(*shape, seed=0):
    """Whole numbers, so that ties abound, with some -inf."""
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn(shape, generator=generator) * 3).round()
    logits[torch.rand(shape, generator=generator) < 0.1] = -torch.inf
    logits[..., 1] = 0
    return logits


@with_both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 29, 500, 1025, 5000, 50_000])
def test_cuda_pruner_matches_cpu_pruner(vocab_size, dtype):
    batch = (1, 2) if DEVICE == "cpu" and vocab_size > 1025 else (2, 3)  # The interpreter is slow.
    emissions = make_tied_logits(*batch, vocab_size, seed=vocab_size).to(dtype)
    for rule in make_strict_rule(4, 0.007), make_strict_rule(1, 0), make_strict_rule(None, 0.3):
        for blank in 0, int(emissions[0, 0].argmax()):
            assert list_sparse_frames(
                prune_cuda_batch(emissions, rule, blank)
            ) == list_sparse_frames(prune_cpu_batch(emissions, rule, blank))


@with_both_backends
def test_cuda_pruner_finds_survivors_in_one_lane():
    emissions = torch.full((1, 2, 5000), -20.0)
    emissions[0, 0, 7::256] = 0
    emissions[0, 1, 7::256] = torch.linspace(-3, 0, 20)
    rule = make_strict_rule(12, 0.01)
    assert list_sparse_frames(prune_cuda_batch(emissions, rule)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule)
    )


@with_both_backends
@pytest.mark.parametrize("vocab_size", [32, 300])
def test_cuda_pruner_keeps_every_token_if_disabled(vocab_size):
    emissions, rule = make_tied_logits(1, 2, vocab_size), make_strict_rule(None, 0)
    assert list_sparse_frames(prune_cuda_batch(emissions, rule)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule)
    )


@with_both_backends
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x[:, ::2, 3:-2],
        lambda x: x[..., ::3],
        lambda x: x[..., 4:-1],
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.double().requires_grad_(),
    ],
)
def test_cuda_pruner_reads_strided_input(view):
    emissions, rule = view(make_tied_logits(3, 4, 200).to(DEVICE)), make_strict_rule(4, 0.01)
    assert list_sparse_frames(prune_cuda_batch(emissions, rule)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule)
    )


@with_both_backends
@pytest.mark.parametrize(
    "convert_lengths", [list, lambda x: torch.tensor(x, dtype=torch.int32, device=DEVICE)]
)
def test_cuda_pruner_ignores_frames_past_lengths(convert_lengths):
    emissions, lengths, rule = make_tied_logits(3, 5, 40), [2, 0, 5], make_strict_rule()
    emissions[0, 2:] = emissions[1] = torch.nan
    actual = prune_cuda_batch(emissions, rule, lengths=convert_lengths(lengths))
    assert list_sparse_frames(actual) == list_sparse_frames(
        prune_cpu_batch(emissions, rule, lengths=lengths)
    )


@with_both_backends
@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32)])
def test_cuda_pruner_accepts_empty_batches(shape):
    assert (
        list_sparse_frames(prune_cuda_batch(torch.zeros(shape), make_strict_rule()))
        == [[]] * shape[0]
    )


@with_both_backends
@pytest.mark.parametrize("lengths", [[2, 6], [-1, 2], [2**40, 1]])
def test_cuda_pruner_rejects_invalid_device_lengths(lengths):
    with pytest.raises(ValueError, match=r"lengths\[\d\] is"):
        prune_cuda_batch(
            make_tied_logits(2, 5, 32),
            make_strict_rule(),
            lengths=torch.tensor(lengths, device=DEVICE),
        )


@with_both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [32, 1025])
@pytest.mark.parametrize(
    ("tokens", "value", "cause"),
    [(3, torch.nan, "NaN"), (-1, torch.inf, r"\+inf"), (slice(None), -torch.inf, "-inf")],
)
def test_cuda_pruner_reports_index_of_invalid_frame(dtype, vocab_size, tokens, value, cause):
    emissions = make_tied_logits(2, 3, vocab_size).to(dtype)
    emissions[1, 2, tokens] = value
    with pytest.raises(ValueError, match=f"{cause}.* frame 2 of utterance 1"):
        prune_cuda_batch(emissions, make_strict_rule())


@with_both_backends
def test_cuda_pruner_applies_limit_to_actual_survivors(monkeypatch):
    for module in "cuda", "sparse_frames":
        monkeypatch.setattr(f"fltop.pruning.{module}.MAX_SURVIVORS", 100)
    emissions, rule = make_tied_logits(1, 4, 500), make_strict_rule(None, 0.5)
    assert list_sparse_frames(prune_cuda_batch(emissions, rule)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule)
    )
    with pytest.raises(ValueError, match="lower top_n"):
        prune_cuda_batch(torch.full((1, 4, 500), -6.0), rule)


def test_cuda_pruner_rejects_probabilities():
    with pytest.raises(ValueError, match="probabilities"):
        prune_cuda_batch(make_tied_logits(1, 3, 32).softmax(-1), make_strict_rule())


@with_both_backends
@pytest.mark.parametrize(("model", "blank"), [("wav2vec2", 0), ("parakeet", 1024)])
def test_cuda_pruner_matches_cpu_pruner_on_speech(utterances, model, blank):
    emissions, rule = (
        torch.from_numpy(utterances(model, "dev-other")[0][0])[None],
        make_strict_rule(),
    )
    assert list_sparse_frames(prune_cuda_batch(emissions, rule, blank)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule, blank)
    )


@with_both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("vocab_size", [13, 127, 1279])
def test_cuda_pruner_ignores_adjacent_memory(dtype, vocab_size):
    """Frames start at every alignment, amid NaN, and their first and last tokens are the best."""
    emissions = torch.full((1, 8, vocab_size + 2), torch.nan, dtype=dtype, device=DEVICE)[
        ..., :vocab_size
    ]
    emissions[:], rule = -torch.inf, make_strict_rule(None, 0)
    emissions[..., 0], emissions[..., -1], emissions[..., vocab_size % 128 - 5] = 1, 2, -3
    assert list_sparse_frames(prune_cuda_batch(emissions, rule, 1)) == list_sparse_frames(
        prune_cpu_batch(emissions, rule, 1)
    )


def run_without_interpreter(*args, **environment):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    process = subprocess.run(
        [sys.executable, *args], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def count_compiled_loads(cache, architecture, *emissions):
    script = Path(__file__).with_name("compile_for_gpu.py")
    process = run_without_interpreter(
        script, str(architecture), *emissions, TRITON_CACHE_DIR=str(cache)
    )
    assert not process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_kernel_compiles_to_vector_loads(tmp_path):
    # The emissions, the bytes in a vector load, the bytes in a score, and the expected load count.
    cases = [
        ("zeros(2, 3, 29)", "16", "4", 2),
        ("zeros(2, 3, 1024)", "16", "4", 8),
        ("zeros(2, 3, 1025)", "16", "4", 9),
        ("zeros(2, 3, 1025).half()", "8", "2", 9),
        ("zeros(2, 3, 50_257).bfloat16()", "16", "2", 7),
    ]
    actual = count_compiled_loads(tmp_path, 90, *(case[0] for case in cases))
    for loads, (_, vector, scalar, expected_count) in zip(actual, cases, strict=True):
        assert loads[vector] >= expected_count
        assert loads[scalar] <= 5  # Blank's score, and a second look at one lane.


def test_kernel_compiles_strided_tokens_for_sm_80(tmp_path):
    [loads] = count_compiled_loads(tmp_path, 80, "zeros(2, 200, 3).half().transpose(1, 2)")
    assert "16" not in loads and loads["2"] > 8


WITH_BROKEN_TRITON = """
import sys, torch
{}
from fltop.options import PruningRule
from fltop.pruning import CudaBatch, prune_batch
for _ in range(2):
    batch = CudaBatch(torch.tensor([[[-9.0, -1.0, -20.0, -0.5]]], device="{}"), None, 4)
    sparse = prune_batch(batch, PruningRule(strict_pruning=True), 0)
    print(sparse.survivors.tolist())
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sys.modules['triton'] = None", "ModuleNotFoundError"),
        ("import triton; triton.__version__ = '2.3.1'", "2.3.1 is older"),
        ("", "RuntimeError"),  # It finds no C compiler or, before that, no driver.
    ],
)
def test_cuda_pruner_falls_back_to_torch_if_triton_fails(tmp_path, fault, cause):
    program = WITH_BROKEN_TRITON.format(fault, DEVICE)
    process = run_without_interpreter("-c", program, PATH="", TRITON_CACHE_DIR=str(tmp_path))
    assert process.stdout.splitlines() == ["[(3, -0.5), (1, -1.0)]"] * 2
    assert process.stderr.count("fltop prunes with torch") == 1 and cause in process.stderr


@with_both_backends
@pytest.mark.gpu
def test_decoder_and_mask_accept_cuda_tensors():
    decoder = fltop.Decoder(["<blk>", *(f"▁{index}" for index in range(99))], nbest=3)
    emissions, lengths = make_tied_logits(4, 30, 100), [30, 7, 0, 19]
    expected = decoder.decode_batch(emissions, lengths)
    assert decoder.decode_batch(emissions.cuda(), torch.tensor(lengths).cuda()) == expected
    assert decoder.decode_batch(list(emissions.cuda()), lengths) == expected
    assert decoder.decode(emissions[0].cuda()) == expected[0]
    assert torch.equal(fltop.mask(emissions.cuda()).cpu(), fltop.mask(emissions))


@pytest.mark.gpu
def test_cuda_pruner_runs_on_current_stream():
    emissions, rule = make_tied_logits(4, 50, 500), make_strict_rule()
    source, late = emissions.cuda(), torch.full(emissions.shape, np.nan, device="cuda")
    prune_cuda_batch(source, rule)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(source)
        assert list_sparse_frames(prune_cuda_batch(late, rule)) == list_sparse_frames(
            prune_cpu_batch(emissions, rule)
        )


@pytest.mark.gpu
def test_cuda_pruner_copies_and_synchronizes_once():
    emissions, lengths = make_tied_logits(4, 50, 500).cuda(), torch.tensor([50, 1, 2, 3]).cuda()
    prune_cuda_batch(emissions, make_strict_rule(), lengths=lengths)
    with torch.profiler.profile() as profile:
        prune_cuda_batch(emissions, make_strict_rule(), lengths=lengths)
    names = [event.name for event in profile.events()]
    assert [name for name in names if name.startswith("Memcpy")] == [
        "Memcpy DtoH (Device -> Pinned)"
    ]
    assert names.count("cudaStreamSynchronize") == 1


@kernel
def restore_frame(sparse, utterance, index, depth):
    restore_pruned_tokens(sparse, utterance, index, sparse.frames[index].best - depth)
    return not is_row_missing(sparse, utterance)


def restore_all_frames(sparse, depth):
    for utterance, (start, stop) in enumerate(sparse.spans.tolist()):
        for index in range(start, stop):
            while not restore_frame(sparse, utterance, index, depth):
                fetch_missing_rows(sparse)


@with_both_backends
@pytest.mark.parametrize("vocab_size", [5, 33, 200])
@pytest.mark.parametrize("top_n", [2, None])
def test_restore_pruned_tokens_matches_reference_on_both_devices(vocab_size, top_n):
    emissions, rule = make_tied_logits(2, 3, vocab_size), PruningRule(top_n, 0.5, restore_top_n=12)
    for sparse in prune_cuda_batch(emissions, rule, 1), prune_cpu_batch(emissions, rule, 1):
        restore_all_frames(sparse, 1.5)
        restore_all_frames(sparse, 0.1)  # A list never shrinks.
        for frames, dense in zip(
            list_sparse_frames(sparse), emissions.float().numpy(), strict=True
        ):
            survivors = prune_frames(dense, top_n, 0.5, 1)
            restored = prune_frames(dense, 12, math.exp(-1.5), 1)
            assert frames == [
                max(pair, key=lambda f: len(f[2])) for pair in zip(survivors, restored, strict=True)
            ]


@with_both_backends
def test_restore_pruned_tokens_is_unaffected_by_frame_with_many_survivors():
    emissions, rule = (
        -torch.arange(80.0).expand(1, 2, 80).clone(),
        PruningRule(None, 0.5, restore_top_n=6),
    )
    emissions[0, 0, :30] = 0
    actual, expected = prune_cuda_batch(emissions, rule), prune_cpu_batch(emissions, rule)
    for sparse in actual, expected:
        restore_all_frames(sparse, 50.0)
    assert list_sparse_frames(actual) == list_sparse_frames(expected)


@pytest.mark.parametrize("prune", [prune_cuda_batch, prune_cpu_batch])
def test_slices_of_one_batch_restore_tokens_in_disjoint_memory(monkeypatch, prune):
    """Threads search such slices at the same time."""
    monkeypatch.setattr(cuda, "_triton_failed", DEVICE == "cpu")
    sparse = prune(make_tied_logits(3, 4, 200), PruningRule(2, 0.5), 1)
    records, write_counts = sparse.survivors.view(np.int64), 0
    original = records.copy()
    for utterance in range(3):
        restore_all_frames(sparse.slice_utterances(utterance, 3).slice_utterances(0, 1), 50.0)
        write_counts += records != original
        records[:] = original
    assert write_counts.max() == 1


@pytest.mark.parametrize("window_scores", [1, 200])
@pytest.mark.parametrize("options", [{}, {"nbest": 3}, {"hotwords": ["7 8"]}])
@pytest.mark.parametrize("word_length", [1, 12])  # Long words make the search exhaustive.
def test_search_fetches_dense_frames_and_matches_cpu(
    monkeypatch, word_length, options, window_scores
):
    monkeypatch.setattr(cuda, "_WINDOW_SCORES", window_scores)
    monkeypatch.setattr(cuda, "_triton_failed", DEVICE == "cpu")  # The interpreter is slow.
    names = ["<blk>", *(f"▁{index}" for index in range(20)), *"abcdefghijklmnopqrst"]
    lexicon = {str(i): [[f"▁{i}", *names[21 + i :][: word_length - 1]]] for i in range(9)}
    decoder = fltop.Decoder(names, lexicon=lexicon, **options)
    emissions, lengths = 3 * make_tied_logits(3, 40, len(names)), [40, 9, 25]
    batch, engine = CudaBatch(emissions.to(DEVICE), lengths, len(names)), decoder._engine
    actual = engine.decode_validated_batch(batch, 2, engine.results.build_hypotheses)
    assert actual == decoder.decode_batch(emissions, lengths)


def test_alignment_reads_tokens_of_any_rank_and_matches_cpu(monkeypatch):
    monkeypatch.setattr(cuda, "_WINDOW_SCORES", 2000)
    monkeypatch.setattr(cuda, "_triton_failed", DEVICE == "cpu")
    emissions = torch.randn((2, 30, 500), generator=torch.Generator().manual_seed(0)) * 9
    chain = [[(s, s, 0, 0), (s, s + 1, 40 * s + 1, 0)] for s in range(10)]
    arcs = np.array([*itertools.chain(*chain), (10, 11, -1, 0)], np.int32)
    config = GraphSearchConfig(index_graphs(arcs), PruningRule())
    batches = CudaBatch(emissions.to(DEVICE), None, 500), make_batch(emissions)
    actual, expected = (decode_lattices(config, batch, False, 1) for batch in batches)
    assert [path.tolist() for path in actual] == [path.tolist() for path in expected]
    assert len(actual[1]) == 31
