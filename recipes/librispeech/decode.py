#!/usr/bin/env python3
"""Decode shards of emissions with one method, and record the transcripts and the time.

SET/0001.npz gives OUTPUT/SET/0001.json. Existing outputs are skipped.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fltop.files.atomic import atomic_write
from fltop.files.emissions import EmissionFile
from fltop.options import PRUNING_NAMES, SEARCH_NAMES, select_keys
from fltop.options.flags import add_flags, resolve_options
from fltop.runtime.process import run_script
from methods import GPU_METHODS, METHODS, DecodingConfig, Transcribe

BATCH_SIZE = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("shards", type=Path, nargs="+")
    parser.add_argument("--method", choices=METHODS, required=True)
    parser.add_argument("--variant", choices=["stock", "unpruned", "fltop"], required=True)
    parser.add_argument("--lang-dir", type=Path, required=True)
    parser.add_argument("--lm", type=Path, help="for the torchaudio method")
    parser.add_argument("--settings", type=Path, help="as `fltop tune` writes them")
    parser.add_argument("--every", type=int, default=1, help="decode every Nth utterance only")
    add_flags(parser, PRUNING_NAMES)
    args = parser.parse_args()

    torch.set_num_threads(1)  # All methods are timed on one core.
    settings = resolve_options(args)
    if args.variant == "unpruned":
        settings |= {"top_n": None, "relative_threshold": 0}
    on_gpu = args.method in GPU_METHODS and torch.cuda.is_available()
    config = DecodingConfig(
        args.lang_dir,
        args.lm,
        torch.device("cuda" if on_gpu else "cpu"),
        with_fltop=args.variant != "stock",
        pruning=select_keys(settings, PRUNING_NAMES),
        search=select_keys(settings, set(SEARCH_NAMES) - set(PRUNING_NAMES)),
    )
    transcribe = METHODS[args.method](config)
    for shard in args.shards:
        output_path = args.output / shard.parent.name / f"{shard.stem}.json"
        if not output_path.exists():
            file = EmissionFile(shard)
            emissions = {key: torch.tensor(file[key]).float() for key in file.ids[:: args.every]}
            texts, seconds = decode_shard(emissions, transcribe, config.device)
            result = {"method": args.method, "variant": args.variant, "device": config.device.type}
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(output_path) as temporary_path:
                temporary_path.write_text(json.dumps(result | {"seconds": seconds, "texts": texts}))


def decode_shard(
    emissions: dict[str, Tensor], transcribe: Transcribe, device: torch.device
) -> tuple[dict[str, str], float]:
    """Return the transcripts by utterance id, and the seconds spent in `transcribe`."""
    # CPU time is the least sensitive to other jobs. On a GPU, reading the results synchronises.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    ids = sorted(emissions, key=lambda key: -len(emissions[key]))  # k2 needs descending lengths.
    transcribe(*pad_batch([emissions[ids[-1]]], device))  # The first call loads compiled code.
    texts: dict[str, str] = {}
    seconds = 0.0
    for start in range(0, len(ids), BATCH_SIZE):
        batch_ids = ids[start : start + BATCH_SIZE]
        batch = pad_batch([emissions[key] for key in batch_ids], device)
        start_time = clock()
        batch_texts = transcribe(*batch)
        seconds += clock() - start_time
        texts.update(zip(batch_ids, batch_texts, strict=True))
    return texts, seconds


def pad_batch(emissions: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([len(x) for x in emissions], dtype=torch.int32, device=device)
    return pad_sequence(emissions, batch_first=True).to(device), lengths


if __name__ == "__main__":
    run_script(main)
