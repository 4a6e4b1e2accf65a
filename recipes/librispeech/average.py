#!/usr/bin/env python3
"""Average the last epochs of a training run into one model."""

import argparse
from pathlib import Path

from checkpoint import load_checkpoint, save_checkpoint
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the averaged checkpoint")
    parser.add_argument("checkpoints", type=Path, help="the output directory of train.py")
    parser.add_argument("--epoch", type=int, required=True, help="the last epoch to average")
    parser.add_argument("--avg", type=int, default=1, help="the number of epochs to average")
    args = parser.parse_args()
    if not 1 <= args.avg <= args.epoch:
        parser.error(f"--avg must be from 1 to --epoch ({args.epoch}), not {args.avg}")

    epochs = range(args.epoch - args.avg + 1, args.epoch + 1)
    mean = load_checkpoint(args.checkpoints / f"epoch-{epochs[0]}.pt")
    for count, epoch in enumerate(epochs[1:], 2):
        weights = load_checkpoint(args.checkpoints / f"epoch-{epoch}.pt")["weights"]
        for name, weight in mean["weights"].items():
            if weight.is_floating_point():
                weight.lerp_(weights[name], 1 / count)
    save_checkpoint(args.output, mean)
    print(f"averaged epochs {epochs[0]} to {epochs[-1]}")


if __name__ == "__main__":
    run_script(main)
