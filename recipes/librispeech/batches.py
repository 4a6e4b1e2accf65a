"""From shards of cuts to padded batches, sharded across the training processes."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler, SpecAugment
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from model import MEL_BINS, compute_subsampled_length


class RankBatch(NamedTuple):
    """The cuts of one process in one training step."""

    cuts: list[MonoCut]
    seed: int
    # A copy of another rank's batch, with zero loss, so that all ranks take the same steps.
    is_padding: bool
    step_batch_count: int  # Summed over all ranks.
    step_seconds: float  # Of audio, summed over all ranks.


class Batch(NamedTuple):
    features: Tensor  # (B, T, 80)
    feature_lengths: Tensor  # (B,)
    targets: Tensor  # (B, U)
    target_lengths: Tensor  # (B,)
    source: RankBatch


class CutDataset:
    """The cuts in an output directory of compute_fbank.py. They are streamed from disk.

    Attributes:
        cut_count: the number of cuts that CTC can align. Only these are batched.
        seconds: their total duration.
        too_short_ids: the ids of the other cuts.
    """

    def __init__(self, directory: Path, tokenizer: SentencePieceProcessor) -> None:
        self.shards = sorted(directory.glob("[0-9]*.jsonl"))
        if not self.shards:
            raise ValueError(f"{directory} contains no cuts; compute the features first")
        self._tokenizer = tokenizer
        self.cut_count, self.seconds = 0, 0.0
        self.too_short_ids: list[str] = []
        for cut in read_cuts(self.shards):
            if self._is_alignable(cut):
                self.cut_count += 1
                self.seconds += cut.duration
            else:
                self.too_short_ids.append(cut.id)
        if not self.cut_count:
            raise ValueError(f"every utterance in {directory} is too short for its text")

    def sample_batches(self, max_duration: float, seed: int) -> Iterator[list[MonoCut]]:
        """Yield batches of up to `max_duration` seconds.

        The sequence is the same in every process, so a batch count is the sampler's whole state.
        """
        shards = random.Random(seed).sample(self.shards, len(self.shards))
        sampler = DynamicBucketingSampler(
            read_cuts(shards).filter(self._is_alignable),
            max_duration=max_duration,
            num_buckets=min(30, self.cut_count // 100),
            duration_bins=None if self.cut_count >= 200 else [max_duration],  # Too few to bucket.
            shuffle=True,
            seed=seed,
            world_size=1,
            rank=0,
        )
        return map(list, sampler)

    def _is_alignable(self, cut: MonoCut) -> bool:
        """CTC needs a frame per token, and a blank between equal tokens."""
        tokens = self._tokenizer.encode(cut.supervisions[0].text)
        min_frames = len(tokens) + sum(a == b for a, b in pairwise(tokens))
        # Batch normalisation needs two frames.
        return compute_subsampled_length(cut.num_frames) >= max(min_frames, 2)


def read_cuts(shards: list[Path]) -> CutSet:
    """Read `shards`, with features from their directory, which may have been moved."""

    def relocate_features(cut: MonoCut) -> MonoCut:
        if cut.has_features:
            filename = Path(cut.features.storage_path).name
            cut.features.storage_path = str(shards[0].with_name(filename))
        return cut

    return CutSet.from_files(shards, shuffle_iters=False).map(relocate_features)


def shard_batches(
    batches: Iterable[list[MonoCut]], rank: int, world_size: int, seed: int = 0, skip: int = 0
) -> Iterator[RankBatch]:
    """Yield the batch of `rank` for each step, after the first `skip` of `batches`.

    If the last step has fewer than `world_size` batches, the remaining ranks get padding.
    """
    indexed_batches = islice(enumerate(batches), skip, None)
    while step := list(islice(indexed_batches, world_size)):
        batch_index, cuts = step[rank % len(step)]
        seconds = sum(cut.duration for _, batch in step for cut in batch)
        yield RankBatch(cuts, hash((seed, batch_index)), rank >= len(step), len(step), seconds)


class BatchCollator(torch.utils.data.Dataset):
    """Loads, augments and pads a `RankBatch`. A `mask_fraction` of 0 disables SpecAugment."""

    def __init__(self, tokenizer: SentencePieceProcessor, mask_fraction: float = 0.0) -> None:
        self._tokenizer = tokenizer
        self._augment = mask_fraction and SpecAugment(
            time_warp_factor=None,  # Speed perturbation replaces time warping.
            features_mask_size=round(mask_fraction * MEL_BINS),
            frames_mask_size=40,
            max_frames_mask_fraction=mask_fraction,
        )

    def __getitem__(self, source: RankBatch) -> Batch:
        features = [load_features(cut) for cut in source.cuts]
        if self._augment:
            # Seeding per batch makes a resumed run identical to an uninterrupted one.
            random.seed(source.seed)
            torch.default_generator.manual_seed(source.seed)
            features = [self._augment(f[None])[0] if len(f) >= 100 else f for f in features]
        texts = [cut.supervisions[0].text for cut in source.cuts]
        targets = [torch.tensor(tokens) for tokens in self._tokenizer.encode(texts)]
        return Batch(*_pad_sequences(features), *_pad_sequences(targets), source)


def load_features(cut: MonoCut) -> Tensor:
    """Return (T, 80) features, normalised over the utterance."""
    try:
        features = torch.from_numpy(cut.load_features())
    except OSError, ValueError, RuntimeError:
        raise ValueError(f"{cut.features.storage_path} is missing or damaged") from None
    features = features - features.mean(0)
    return features / (features.std() + 1e-5)


def _pad_sequences(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(s) for s in sequences])
