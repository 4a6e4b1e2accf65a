import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.options import PruningRule
from fltop.pruning import make_batch, prune_batch
from reference import list_sparse_frames, prune_frames, select_survivors

rules = st.tuples(st.none() | st.integers(1, 40), st.sampled_from([0, 1e-30, 0.007, 0.5, 1]))


def make_logits(seed, vocab_size):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 4, (9, vocab_size)).round(rng.integers(3)).astype(np.float32)
    values[rng.random(values.shape) < 0.2] = -np.inf
    values[:, rng.integers(vocab_size)] = -1
    return values


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32), vocab_size=st.integers(1, 70) | st.just(1025), rule=rules)
def test_prune_batch_matches_reference(seed, vocab_size, rule):
    emissions, blank = make_logits(seed, vocab_size), seed % vocab_size
    actual = prune_batch(make_batch([emissions]), PruningRule(*rule), blank)
    assert list_sparse_frames(actual) == [prune_frames(emissions, *rule, blank)]


@given(seed=st.integers(0, 2**32), vocab_size=st.integers(2, 70), rule=rules)
def test_mask_keeps_reference_survivors(seed, vocab_size, rule):
    emissions, blank = make_logits(seed, vocab_size), seed % vocab_size
    expected = np.full_like(emissions, -1e4)
    for time, frame in enumerate(emissions):
        survivors = [blank, *select_survivors(frame, *rule)]
        expected[time, survivors] = np.maximum(frame[survivors], -1e4)
    assert np.array_equal(fltop.mask(emissions, *rule, blank=blank - vocab_size), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_mask_keeps_dtype_and_does_not_modify_input(dtype):
    emissions = torch.from_numpy(make_logits(0, 40)).to(dtype).reshape(3, 3, 40)
    before = emissions.clone()
    masked = fltop.mask(emissions, 2, lengths=torch.tensor([3, 0, 1]))
    assert masked.dtype == dtype and torch.equal(emissions, before)
    assert torch.equal(masked[0], fltop.mask(emissions[0], 2)) and (masked[1] < -9000).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_prune_batch_reads_every_16_bit_value_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    emissions = values[values.isfinite()].reshape(-1, 32).flip(0)
    actual = prune_batch(make_batch([emissions]), PruningRule(None, 0), 0)
    assert list_sparse_frames(actual) == [prune_frames(emissions.float().numpy(), None, 0, 0)]


def test_prune_batch_is_exact_without_float16_instruction(tmp_path):
    generic_cpu = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": tmp_path,
    }
    command = [sys.executable, "-m", "pytest", __file__, "-k", "16_bit or rejects_nan"]
    subprocess.run(command, env=os.environ | generic_cpu, check=True)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.pad(x, ((0, 0), (3, 5)), constant_values=np.nan)[:, 3:-5],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.tolist(),
        lambda x: torch.from_numpy(x).requires_grad_(),
        lambda x: torch.from_numpy(x).bfloat16().T.contiguous().T,
        lambda x: torch.from_numpy(x).double(),
    ],
)
def test_prune_batch_is_independent_of_layout_and_dtype(convert):
    emissions, rule = make_logits(1, 33).round(), PruningRule()
    assert list_sparse_frames(
        prune_batch(make_batch([convert(emissions)]), rule, 0)
    ) == list_sparse_frames(prune_batch(make_batch([emissions]), rule, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [3, 16, 37])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_mask_rejects_nan_in_every_column(dtype, vocab_size, nan):
    for column in range(vocab_size):
        emissions = torch.zeros(2, 4, vocab_size, dtype=dtype) - torch.arange(vocab_size)
        emissions[1, 2, column] = nan
        with pytest.raises(ValueError, match="NaN in frame 2 of utterance 1"):
            fltop.mask(emissions.to(dtype), 1)
