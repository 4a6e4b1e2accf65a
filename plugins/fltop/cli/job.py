"""The job behind `transcribe`, `emit` and `align`: a model's emissions for each utterance."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from fltop import transcription
from fltop.cli.outputs import FileFailures, prepare_output_directory
from fltop.corpus.outputs import (
    SUBTITLE_FORMATS,
    CombinedFile,
    Output,
    OutputPolicy,
    StandardOutput,
    UtteranceFiles,
    get_combined_filename,
    get_file_stem,
)
from fltop.corpus.table import DiskTable
from fltop.corpus.utterances import Shard, is_corpus, read_utterances, select_shard
from fltop.files.text import write_text
from fltop.options import select_keys
from fltop.options.flags import format_flag, resolve_options
from fltop.runtime.validation import check_count, check_number
from fltop.transcription.transcript import Utterance

if TYPE_CHECKING:
    from fltop.transcription.emitter import Emitter

# Maps an utterance and the (T, V) chunks of its emissions, on the model's device, to its result.
ProcessUtterance = Callable[[Utterance, Iterator[Any]], Any]

# The arguments that may differ when a job is resumed, as they do not define its results.
_RESUMABLE_ARGUMENTS = {"data", "out", "resume", "overwrite", "allow_commands", "text"}
_RESUMABLE_ARGUMENTS |= {"shard", "settings", "device", "batch_seconds", "half"}
_MAX_BATCH_SECONDS = 3600


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="+",
        help="audio or video files, Kaldi data directories, or lhotse manifests (.jsonl.gz)",
    )
    add(
        "--model",
        default=transcription.DEFAULT_MODEL,
        help="name or directory of a Hugging Face CTC model (default: %(default)s)",
    )
    add("--channel", type=int, metavar="N", help="1-based index (default: the mean of all)")
    add("--track", type=int, metavar="N", help="1-based audio track (default: the file's default)")
    add("--device", help="such as cpu or cuda:1 (default: cuda if available)")
    add(
        "--window",
        type=float,
        default=transcription.DEFAULT_WINDOW_SECONDS,
        metavar="SECONDS",
        help="duration of each model input (default: %(default)s)",
    )
    group = parser.add_argument_group("corpus jobs")
    add = group.add_argument
    add("--overwrite", action="store_true", help="replace existing files in --out")
    add("--resume", action="store_true", help="skip the utterances that are finished in --out")
    add("--shard", type=_parse_shard, metavar="I/N", help="process only part I of N, from 1 to N")
    add("--allow-commands", action="store_true", help="run shell commands in wav.scp or manifests")
    add(
        "--batch-seconds",
        type=float,
        metavar="SECONDS",
        help="audio in one batch (default: 200 on a GPU, and no batches on a CPU)",
    )
    add(
        "--half",
        action=argparse.BooleanOptionalAction,
        help="use float16 if it agrees with float32 on the first batches (default: on a GPU)",
    )


def add_output_arguments(
    parser: argparse.ArgumentParser, formats: Iterable[str], default_format: str
) -> None:
    add = parser.add_argument
    help_text = "default: %(default)s"
    add("--format", choices=list(formats), type=str.lower, default=default_format, help=help_text)
    add("-o", "--out", type=Path, metavar="DIR", help="output directory (default: standard output)")


def _parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, not {text!r}")
    return Shard(int(match[1]), int(match[2]))


class Job:
    """The work that the command line `args` describes. It is checked before a model is loaded."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._format: str = getattr(args, "format", "npz")
        self._corpora = [path for path in args.data if is_corpus(path)]
        self.has_corpus = bool(self._corpora)
        if args.resume and not args.out:
            raise ValueError("--resume needs --out DIR, where finished results are kept")
        if args.batch_seconds is not None:
            check_number("--batch-seconds", args.batch_seconds, 0, _MAX_BATCH_SECONDS)
        if args.channel is not None:
            check_count("channel", args.channel)
        self._options = resolve_options(args)  # They include the contents of --settings.
        settings = {
            format_flag(name): str(value)
            for name, value in {**vars(args), **self._options}.items()
            if name not in _RESUMABLE_ARGUMENTS
        }
        self._policy = OutputPolicy(settings, args.resume, args.overwrite)
        # torch and transformers read these once, on import. Spin-waiting is slow under load.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        if Path("/sys/kernel/mm/transparent_hugepage").exists():  # Otherwise torch would warn.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # It saves many page faults.
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def create_text_output(self) -> Output:
        """Return the output that `--format` and `--out` select."""
        args = self._args
        if not args.out:
            return StandardOutput(self._format)
        if self._format in SUBTITLE_FORMATS or not (self.has_corpus or self._format == "cuts"):
            return self.create_file_output(self._format.replace("text", "txt"), write_text)
        prepare_output_directory(args.out, [], args.overwrite)
        path = args.out / get_combined_filename(self._format, args.shard)
        if path.exists() and any(map(path.samefile, filter(Path.exists, self._corpora))):
            raise ValueError(f"the output {path} would overwrite an input file")
        # Files from another division into shards would duplicate utterances.
        stem, suffix = get_combined_filename(self._format).split(".", 1)
        for other in args.out.glob(f"{stem}.*{suffix}"):
            match = re.fullmatch(rf"{stem}(?:\.\d+-of-(\d+))?\.{suffix}", other.name)
            if match and int(match[1] or 0) != (args.shard.total if args.shard else 0):
                raise ValueError(f"{other} has another shard count; remove it, or change --out")
        settings = self._policy.settings | {"corpus": " ".join(map(os.path.abspath, self._corpora))}
        return CombinedFile(path, self._format, self._policy._replace(settings=settings))

    def create_file_output(
        self, suffix: str, write_file: Callable[[Path, Any], None]
    ) -> UtteranceFiles:
        args = self._args
        prepare_output_directory(args.out, [], args.overwrite)
        return UtteranceFiles(args.out, suffix, write_file, self._policy)

    def load_transcriber(self, lm: Any, lexicon: Path | None) -> "transcription.Transcriber":
        options = select_keys(vars(self._args), ["window", "channel", "track", "device"])
        options.update(self._options)
        return transcription.Transcriber(self._args.model, lm, lexicon, **options)

    def run(
        self,
        output: Output,
        load_model: Callable[[], tuple["Emitter", ProcessUtterance]],
        prepare_utterance: Callable[[Utterance], None] = lambda _: None,
    ) -> int:
        """Process the unfinished utterances into `output`, and return the exit status.

        `prepare_utterance` may modify each utterance of the shard, before any is processed.
        """
        args, pending, total_hours = self._args, DiskTable[Utterance](), 0.0
        utterances = self._check_unique_ids(read_utterances(args.data), output)
        for index, utterance in select_shard(utterances, args.shard or Shard()):
            utterance.source_channel = utterance.source_channel or args.channel
            prepare_utterance(utterance)
            if not output.register_utterance(index, utterance):
                pending.add(utterance)
                total_hours += (utterance.duration or float("inf")) / 3600
        if self._format in SUBTITLE_FORMATS and not args.out and len(pending) > 1:
            raise ValueError(f"--format {self._format} needs a file per utterance; pass --out DIR")
        unit = "utterances" if self.has_corpus else "files"
        self.failures = FileFailures(args.subcommand, len(pending), unit)
        if len(pending):
            self._process_utterances(pending, total_hours, output, *load_model())
        output.finish()
        return self.failures.report_status()

    def _check_unique_ids(
        self, utterances: Iterable[Utterance], output: Output
    ) -> Iterator[Utterance]:
        """Yield `utterances`, and raise if two would be indistinguishable in `output`."""
        has_paths = self._format == "json" or (self._format == "text" and not self.has_corpus)
        has_paths &= not self._args.out
        names = DiskTable[str]()
        for utterance in utterances:
            name, keys = get_display_name(utterance), [utterance.id]
            if isinstance(output, UtteranceFiles) or not utterance.is_listed:
                # Some file systems are case-insensitive. No id starts with a space.
                keys.append(" " + "_".join(get_file_stem(utterance).casefold().split()))
            for key in keys:
                if (first := names.add(name, key)) and (utterance.is_listed or not has_paths):
                    raise ValueError(f"{first} and {name} would get the same name in the output")
            yield utterance

    def _process_utterances(
        self,
        pending: DiskTable[Utterance],
        total_hours: float,
        output: Output,
        emitter: "Emitter",
        process: ProcessUtterance,
    ) -> None:
        from fltop.corpus.audio import read_utterance_audio
        from fltop.corpus.pipeline import BatchRunner, WindowCheckpoints, compute_corpus_emissions

        args, failures, pending_count = self._args, self.failures, len(pending)
        needs_cuts = self._format in ("cuts", "npz")
        results = compute_corpus_emissions(
            read_utterance_audio(pending, emitter, args.allow_commands, needs_cuts),
            emitter,
            BatchRunner(emitter.model, args.batch_seconds, args.half),
            WindowCheckpoints(args.out, self._policy.settings),
        )

        def count_progress(chunks: Iterable[Any]) -> Iterator[Any]:
            for chunk in chunks:
                yield chunk
                hours = len(chunk) * emitter.frame_seconds / 3600  # Frames can overhang the audio.
                progress_bar.update(min(hours, total_hours - progress_bar.n))

        done_count = 0
        with _create_progress_bar(total_hours) as progress_bar:
            for done_count, (utterance, chunks) in enumerate(results, 1):
                name, result = get_display_name(utterance), None
                progress_bar.set_description_str(f"{done_count:,} of {pending_count:,}", False)
                with failures.catch_errors(name):
                    result = process(utterance, count_progress(chunks))
                # An error in an output that all utterances share is fatal.
                has_own_file = isinstance(output, UtteranceFiles)
                with failures.catch_errors(name) if has_own_file else nullcontext():
                    if result is not None:
                        output.write_result(utterance, result)
        if done_count < pending_count:  # The pipeline failed, and `catch_errors` has logged why.
            raise ValueError(f"the job stopped after {done_count} of {pending_count} utterances")


def get_display_name(utterance: Utterance) -> str:
    return f"utterance {utterance.id}" if utterance.is_listed else utterance.source


def _create_progress_bar(total_hours: float) -> tqdm:
    """`total_hours` is infinite if some utterance has no declared duration."""
    bar_format = "{desc}: {n:,.2f} h of audio [{elapsed}]"
    if is_known := total_hours < float("inf"):
        bar_format = "{desc}: |{bar}| {n:,.2f} of {total_fmt} h [{elapsed}<{remaining}]"
    total = total_hours if is_known else None
    return tqdm(total=total, bar_format=bar_format, unit_scale=True, leave=False, disable=None)
