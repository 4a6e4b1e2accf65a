#!/usr/bin/env python3
"""Tune the scale of an HLG's scores on the dev set, and write it to a settings file."""

import argparse
from pathlib import Path

from fltop.cli.inputs import index_utterances, load_references
from fltop.decoder.graph_decoder import GraphDecoder
from fltop.options import write_settings
from fltop.runtime.process import run_script
from fltop.tuning import search_weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("emissions", type=Path, nargs="+")
    parser.add_argument("--graph", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()

    emissions = {key: file[key] for key, file in index_utterances(args.emissions).items()}

    def decode_dev_set(lm_weight: float, _word_score: float) -> list[str]:
        decoder = GraphDecoder(args.graph, lm_weight=lm_weight)
        results = decoder.decode_batch(list(emissions.values()), names=list(emissions))
        return [hypotheses[0].text for hypotheses in results]

    references = load_references(list(emissions), args.text)
    scale = search_weights(decode_dev_set, references, lm_weight=0.5, vary=["lm_weight"]).lm_weight
    write_settings(args.output, {"lm_weight": scale})
    print(f"the graph's scale is {scale}")


if __name__ == "__main__":
    run_script(main)
