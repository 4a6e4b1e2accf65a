"""`fltop emit`: recordings or a corpus to emissions and a token file, for `decode` and `tune`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fltop.cli.job import Job, add_job_arguments
from fltop.files.emissions import (
    EMISSION_SUFFIXES,
    MAX_METADATA_BYTES,
    TOKENS_FILENAME,
    write_emissions,
)
from fltop.files.text import read_text, write_text
from fltop.options.flags import add_flags
from fltop.transcription.transcript import Utterance
from fltop.vocabulary.token_formats import format_token_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help=f"output directory for {TOKENS_FILENAME} and one .npz file per utterance",
    )
    add_flags(parser, ["language"])


def run_command(args: argparse.Namespace) -> int:
    job, token_path = Job(args), args.out / TOKENS_FILENAME
    output = job.create_file_output("npz", lambda path, result: write_emissions(path, *result))

    def load_model() -> Any:
        from fltop.transcription.emitter import Emitter, PretrainedModel

        model = PretrainedModel(args.model, args.device, language=getattr(args, "language", None))
        emitter = Emitter(model, args.window, args.channel, args.track)
        token_table = format_token_table(model.tokens, model.blank, model.separator)
        # Several jobs may fill one directory, but all its files must match the one token file.
        has_tokens = token_path.exists() and read_text(token_path) == token_table
        replaces_model = token_path.exists() and not has_tokens
        if replaces_model and not args.overwrite:
            raise ValueError(f"{token_path} has different tokens; use another --out")
        for path in _list_emission_files(args.out) if replaces_model else []:
            if not output.pending_digests.get(path.name):
                raise ValueError(
                    f"{token_path} has different tokens, which {path} still needs; "
                    "remove the other model's files, or use another --out"
                )

        def collect_emissions(utterance: Utterance, chunks: Iterator[Any]) -> Any:
            nonlocal has_tokens
            emissions = np.concatenate([chunk.cpu().numpy() for chunk in chunks])
            if not has_tokens:
                # An interrupted job must not leave old emissions beside the new tokens.
                for path in _list_emission_files(args.out) if replaces_model else []:
                    path.unlink()
                write_text(token_path, token_table)
                has_tokens = True
            return {utterance.id: emissions}, _build_metadata(utterance, emitter.frame_seconds)

        return emitter, collect_emissions

    return job.run(output, load_model)


def _list_emission_files(directory: Path) -> Iterator[Path]:
    return (path for path in directory.glob("[!.]*") if path.suffix.lower() in EMISSION_SUFFIXES)


def _build_metadata(utterance: Utterance, frame_seconds: float) -> dict[str, Any]:
    """Return what `fltop decode` needs for word times and cuts."""
    fields = asdict(replace(utterance, text=None))
    metadata = {"frame_seconds": frame_seconds, "utterance": fields}
    if len(json.dumps(metadata)) > MAX_METADATA_BYTES:
        fields["cut"].pop("supervisions", None)
    if len(json.dumps(metadata)) > MAX_METADATA_BYTES:
        fields["cut"] = None
    return metadata
