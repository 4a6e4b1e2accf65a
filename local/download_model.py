#!/usr/bin/env python3
"""Download a Hugging Face CTC model into the hub's cache, for nodes without internet access."""

import argparse

from fltop.runtime.process import run_script
from fltop.transcription.pretrained import PretrainedModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    model = PretrainedModel(parser.parse_args().name, "cpu")
    print(f"{model.name}: {model.sample_rate / model.samples_per_frame:g} frames per second")


if __name__ == "__main__":
    run_script(main)
