"""`fltop align`: recordings or a corpus, with known transcripts, to word and line times."""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fltop.cli.job import Job, add_job_arguments, add_output_arguments, get_display_name
from fltop.corpus.utterances import is_corpus, read_kaldi_table
from fltop.files.text import read_text
from fltop.options.flags import add_flags
from fltop.runtime.process import format_error
from fltop.transcription.transcript import FORMATTERS, Utterance, build_utterance_transcript

_TRANSCRIPT_SUFFIXES = ".txt", ".lab"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--text", type=Path, help="`id word word ...` lines for all utterances")
    add_output_arguments(parser, ["json", "ctm", "srt", "vtt", "cuts"], "json")
    add_flags(parser, ["language"])
    parser.epilog = (
        "Without --text, a corpus supplies its own transcripts. That of a recording is the .txt "
        "or .lab file after it in the arguments, or else the one with its name."
    )


def run_command(args: argparse.Namespace) -> int:
    transcript_paths = _pair_transcripts(args.data)
    if transcript_paths and args.text:
        raise ValueError("--text cannot be combined with a transcript file among the recordings")
    args.data = [path for path in args.data if not _is_transcript(path)]
    job, texts = Job(args), read_kaldi_table(args.text) if args.text else None

    def find_text(utterance: Utterance) -> str:
        if texts is not None:
            if entry := texts.get(utterance.id):
                return entry[1]
            raise ValueError(f"no line of {args.text} starts with the id {utterance.id!r}")
        if utterance.is_listed:
            if utterance.text is None:
                raise ValueError("the corpus has no transcript for it")
            return utterance.text
        recording = Path(utterance.source)
        suffixes = *_TRANSCRIPT_SUFFIXES, *map(str.upper, _TRANSCRIPT_SUFFIXES)
        candidates = filter(Path.is_file, map(recording.with_suffix, suffixes))
        if path := transcript_paths.get(recording) or next(candidates, None):
            return read_text(path)
        raise ValueError(f"its transcript {recording.with_suffix('.txt')} does not exist")

    def attach_text(utterance: Utterance) -> None:
        try:
            utterance.text = find_text(utterance)
        except (ValueError, OSError) as error:
            utterance.error = utterance.error or format_error(error)

    def load_model() -> Any:
        transcriber = job.load_transcriber(lm=False, lexicon=None)

        def align_utterance(utterance: Utterance, chunks: Iterator[Any]) -> str:
            text, frame_seconds = utterance.text or "", transcriber.emitter.frame_seconds
            emissions = np.concatenate([chunk.cpu().numpy() for chunk in chunks])
            hypothesis = transcriber.decoder.align_text(emissions, text)
            if not hypothesis.words:
                name = get_display_name(utterance)
                job.failures.log_message(f"warning: {name}: the transcript is empty")
            transcript = build_utterance_transcript(hypothesis, frame_seconds, utterance)
            return FORMATTERS[args.format](transcript)

        return transcriber.emitter, align_utterance

    return job.run(job.create_text_output(), load_model, attach_text)


def _is_transcript(path: Path) -> bool:
    return path.suffix.lower() in _TRANSCRIPT_SUFFIXES


def _pair_transcripts(paths: list[Path]) -> dict[Path, Path]:
    """Map each recording in `paths` to the transcript file that follows it, if there is one."""
    pairs = {}
    for previous, path in pairwise([None, *paths]):
        if path and _is_transcript(path):
            if not previous or _is_transcript(previous) or is_corpus(previous):
                raise ValueError(f"the transcript {path} must follow its recording")
            pairs[previous] = path
    return pairs
