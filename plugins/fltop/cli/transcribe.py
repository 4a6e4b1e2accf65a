"""`fltop transcribe`: recordings or a corpus to text, word times or subtitles."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fltop.cli import captions
from fltop.cli.job import Job, add_job_arguments, add_output_arguments, get_display_name
from fltop.options import OPTIONS
from fltop.options.flags import add_flags, add_settings_flag
from fltop.transcription.transcript import (
    FORMATTERS,
    Utterance,
    build_utterance_transcript,
    format_kaldi,
    format_path_and_text,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--lm", type=Path, default=True, help="an ARPA file or KenLM binary (default: the model's)")
    add("--no-lm", dest="lm", action="store_false", help="ignore the model's language_model/")
    add = parser.add_argument
    add("--lexicon", type=Path, help="`word token token ...` lines; restricts the output words")
    add_output_arguments(parser, FORMATTERS, "text")
    captions.add_arguments(parser)
    add_settings_flag(parser)
    add_flags(parser, [name for name in OPTIONS if name != "nbest"])


def run_command(args: argparse.Namespace) -> int:
    job, format_transcript = Job(args), FORMATTERS[args.format]
    if Path("-") in args.data:
        if len(args.data) > 1 or args.out or args.shard or args.format == "cuts":
            raise ValueError("- cannot be combined with other inputs, --out, --shard or cuts")
        captions.caption_standard_input(job.load_transcriber(args.lm, args.lexicon), args)
        return 0
    if args.format == "text" and job.has_corpus:
        format_transcript = format_kaldi
    elif args.format == "text" and not args.out and len(args.data) > 1:
        format_transcript = format_path_and_text

    def load_model() -> Any:
        transcriber = job.load_transcriber(args.lm, args.lexicon)

        def transcribe_utterance(utterance: Utterance, chunks: Iterator[Any]) -> str:
            stream, frame_seconds = transcriber.decoder.stream(), transcriber.emitter.frame_seconds
            for chunk in chunks:
                stream.feed(chunk)
            transcript = build_utterance_transcript(stream.finish()[0], frame_seconds, utterance)
            if not transcript.words:
                name = get_display_name(utterance)
                job.failures.log_message(f"warning: {name}: no words were recognized")
            return format_transcript(transcript)

        return transcriber.emitter, transcribe_utterance

    return job.run(job.create_text_output(), load_model)
