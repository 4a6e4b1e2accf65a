#!/usr/bin/env python3
"""Train `bpe.model` with icefall's options, which `fltop vocab-size` also measures with."""

import argparse
from pathlib import Path

from fltop.calculus import ICEFALL, Corpus, read_utterances, trainer
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("text", type=Path, help="one sentence per line")
    parser.add_argument("--vocab-size", type=int, required=True)
    parser.add_argument("--model-type", choices=["bpe", "unigram"], default="bpe")
    args = parser.parse_args()

    sentences = read_utterances(args.text, "text")
    corpus = Corpus.from_utterances(
        sentences, keep_sentences=args.model_type == "unigram", for_calculus=False
    )
    model = trainer.train_model(corpus, args.model_type, args.vocab_size, ICEFALL)
    if len(model) < args.vocab_size:
        raise ValueError(f"{args.text} supports only {len(model)} pieces, not {args.vocab_size}")
    args.output.write_bytes(model.serialized_model_proto())


if __name__ == "__main__":
    run_script(main)
