import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fltop.transcription.windows import WindowLayout, WindowMerger, WindowSplitter

OFFLINE_LAYOUT, LIVE_LAYOUT = WindowLayout(62, 62, 50, 9, 3), WindowLayout(10, 30, 6, 4, 2)


@given(
    st.sampled_from([OFFLINE_LAYOUT, LIVE_LAYOUT]),
    st.lists(st.integers(0, 900), max_size=6),
    st.sampled_from([-1, 0, 1]),
    st.integers(0, 9),
)
def test_windows_give_each_frame_once_in_order_and_within_the_latency(
    layout, block_sizes, extra_frames, seed
):
    """Models differ by up to one frame in their output length for the same samples."""
    frame_shift, sample_count, rng = 3, sum(block_sizes), np.random.default_rng(seed)
    splitter, merger, chunks = WindowSplitter(layout, frame_shift), WindowMerger(layout, 0), []

    def merge_windows(windows):
        for samples in windows:
            assert len(samples) <= layout.max_size * frame_shift
            frames = np.arange(max(len(samples) // frame_shift + extra_frames, 1))
            # Column 0 is blank's score, and column 1 the frame's index in the recording.
            columns = -rng.random(len(frames)), samples[0] // frame_shift + frames
            chunks.extend(merger.push(np.stack(columns, 1)))

    for block in np.split(np.arange(sample_count), np.cumsum(block_sizes, dtype=int)):
        merge_windows(splitter.push(block))
        assert splitter.sample_count // frame_shift - sum(map(len, chunks)) < layout.first_size
    merge_windows(splitter.flush())
    expected_count = max(sample_count // frame_shift + extra_frames, 1) if sample_count else 0
    actual = [frame for chunk in chunks + merger.flush() for frame in chunk[:, 1]]
    assert actual == list(range(expected_count))


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("position", range(82, 98))
def test_merger_keeps_one_copy_of_a_token_shifted_by_a_frame(position, shift):
    previous, current = torch.zeros(2, 100, 1)
    previous[position], current[position - 80 + shift] = -9, -9
    merger = WindowMerger(WindowLayout(100, 100, 80, 15, 5), blank=0)
    assert torch.cat(merger.push(previous) + merger.push(current) + merger.flush()).sum() == -9
