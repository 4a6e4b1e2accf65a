#!/usr/bin/env python3
"""Save a model's log-probabilities for `fltop decode`: one .npz for each shard of cuts.

Blank is column 0, where k2 and CUCTCDecoder need it. Existing outputs are skipped.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from lhotse import MonoCut

from batches import load_features, read_cuts
from checkpoint import load_model
from fltop.files.emissions import write_emissions
from fltop.runtime.process import run_script

ComputeEmissions = Callable[[MonoCut], np.ndarray]  # Returns (T, V) log-probabilities.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("shards", type=Path, nargs="+")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, help="a checkpoint; the cuts need features")
    source.add_argument("--pretrained", help="a Hugging Face CTC model, by name or directory")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16", "float16"], default="float32"
    )
    args = parser.parse_args()

    dtype = getattr(torch, args.precision)
    if args.model:
        compute_emissions = load_trained_model(args.model, dtype)
    else:
        compute_emissions = load_pretrained_model(args.pretrained, dtype)
    args.output.mkdir(parents=True, exist_ok=True)
    for shard in args.shards:
        output_path = args.output / f"{shard.stem}.npz"
        if not output_path.exists():
            # One utterance at a time, because padding would change the result.
            emissions = {
                cut.id: compute_emissions(cut).astype(np.float16) for cut in read_cuts([shard])
            }
            write_emissions(output_path, emissions)
            print(f"{output_path}: {len(emissions)} utterances")


def load_trained_model(path: Path, dtype: torch.dtype) -> ComputeEmissions:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_model(path).to(device)

    @torch.inference_mode()
    def compute_emissions(cut: MonoCut) -> np.ndarray:
        features = load_features(cut).to(device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            emissions, _ = model(features[None], torch.tensor([len(features)], device=device))
        return emissions[0].cpu().numpy()

    return compute_emissions


def load_pretrained_model(name: str, dtype: torch.dtype) -> ComputeEmissions:
    from fltop.transcription.audio import read_audio_blocks
    from fltop.transcription.pretrained import PretrainedModel

    model = PretrainedModel(name, dtype=dtype)
    blank_first_order = np.argsort(np.arange(len(model.tokens)) != model.blank, kind="stable")

    def compute_emissions(cut: MonoCut) -> np.ndarray:
        path = cut.recording.sources[0].source
        try:
            samples = np.concatenate(list(read_audio_blocks(path, model.sample_rate)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return model.compute_emissions(samples).take(blank_first_order, axis=1)

    return compute_emissions


if __name__ == "__main__":
    run_script(main)
