#!/usr/bin/env python3
"""Compute 80 log mel energies every 10 ms for shards of cuts. Existing shards are skipped."""

import argparse
from pathlib import Path

from lhotse import CutSet, Fbank, FbankConfig, LilcomChunkyWriter, MonoCut
from lhotse.audio import AudioLoadingError, DurationMismatchError

from fltop.files.atomic import atomic_write
from fltop.runtime.process import run_script

SAMPLE_RATE = 16_000
FBANK = Fbank(FbankConfig(sampling_rate=SAMPLE_RATE, num_mel_bins=80))
SPEEDS = (0.9, 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("shards", type=Path, nargs="+", help="from prepare_manifests.py")
    parser.add_argument(
        "--perturb-speed", action="store_true", help=f"add copies at speeds {SPEEDS}"
    )
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    for shard in args.shards:
        manifest = args.output.resolve() / shard.name
        if manifest.exists():
            continue
        cuts = list(CutSet.from_file(shard))
        if args.perturb_speed:
            cuts += [cut.perturb_speed(speed) for speed in SPEEDS for cut in cuts]
        with LilcomChunkyWriter(manifest.with_suffix(".lca")) as storage:
            cuts = [compute_features(cut, storage) for cut in cuts]
        with atomic_write(manifest) as temporary_path:
            CutSet.from_cuts(cuts).to_file(temporary_path)
        print(f"{manifest}: {len(cuts):,} cuts")


def compute_features(cut: MonoCut, storage: LilcomChunkyWriter) -> MonoCut:
    if cut.sampling_rate != SAMPLE_RATE:
        cut = cut.resample(SAMPLE_RATE)
    try:
        return cut.compute_and_store_features(FBANK, storage)
    except AudioLoadingError, DurationMismatchError:
        # lhotse's message is several screens long: it lists every backend that it tried.
        raise ValueError(f"{cut.recording.sources[0].source} is corrupt or unreadable") from None


if __name__ == "__main__":
    run_script(main)
