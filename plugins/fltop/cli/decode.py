"""`fltop decode`: saved emissions to transcripts, word times or subtitles, and a WER."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from fltop.cli.inputs import (
    add_input_arguments,
    find_token_file,
    index_utterances,
    list_emission_files,
    load_references,
)
from fltop.cli.outputs import FileFailures, prepare_output_directory
from fltop.corpus.outputs import (
    SUBTITLE_FORMATS,
    get_combined_filename,
    get_file_stem,
    sort_results,
)
from fltop.decoder.decoder import Decoder
from fltop.decoder.graph_decoder import GRAPH_OPTIONS, GraphDecoder
from fltop.evaluation.wer import count_errors
from fltop.files.atomic import check_writable, is_stream
from fltop.files.compressed import write_blocks
from fltop.files.emissions import EmissionFile
from fltop.files.text import write_text
from fltop.options import OPTIONS, select_keys
from fltop.options.flags import add_flags, add_settings_flag, format_flag, resolve_options
from fltop.pruning.emissions import Array
from fltop.pruning.sparse_frames import prefix_errors_with_utterance
from fltop.runtime.validation import check_count, check_number
from fltop.transcription.transcript import FORMATTERS, Utterance, build_utterance_transcript

# Maps (T, V) emissions by utterance id to the n-best list of each utterance. Its items are texts
# for the formats without times, which is faster, and hypotheses for the others.
_BatchDecoder = Callable[[dict[str, Array]], list[list[Any]]]

_UNTIMED_FORMATS = "kaldi", "text"
_MAX_BATCH_BYTES, _MAX_BATCH_SIZE = 1 << 28, 512


class _Result(NamedTuple):
    best_text: str
    formatted: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--text", type=Path, help="`id word word ...` references, for the WER")
    add = parser.add_argument
    add("--format", choices=FORMATTERS, type=str.lower, default="kaldi", help="default: kaldi")
    add(
        "--frame-shift",
        type=float,
        metavar="SECONDS",
        help="the model's frame shift, for word times (default: what `fltop emit` stored)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        help="a file, or a directory for subtitles and cuts (default: standard output)",
    )
    add_settings_flag(parser)
    group = parser.add_argument_group(
        "decoding graph",
        "Replaces --lexicon and --lm. --lm-weight then scales the graph's scores, --beam-size "
        "defaults to 10000, and --tokens to tokens.txt in the graph's directory.",
    )
    group.add_argument("--graph", type=Path, help="a lang dir's HLG.pt or HLG.fst")
    group.add_argument("--words", type=Path, help="default: words.txt in the graph's directory")
    add_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    args.emissions = list_emission_files(args.emissions)
    if not (args.tokens or args.graph):
        args.tokens = find_token_file(args.emissions)
    if getattr(args, "nbest", 1) > 1 and args.format not in ("kaldi", "json"):
        raise ValueError(f"--nbest needs --format kaldi or json, not {args.format}")
    if args.frame_shift is not None:
        check_number("--frame-shift", args.frame_shift, 0.001, 1)
    if args.output:
        _prepare_output(args)
    if args.threads is not None:
        check_count("--threads", args.threads)
    failures = FileFailures("decode", len(args.emissions))
    utterances = index_utterances(args.emissions, failures.catch_errors)
    references = load_references(list(utterances), args.text) if args.text else None
    _validate_format(utterances, args)
    decode_batch = _load_graph_decoder(args) if args.graph else _load_ctc_decoder(args)
    results = _decode_utterances(utterances, decode_batch, args, failures)
    _write_results(results, args, failures)
    # The WER of the remaining files could be mistaken for that of the whole set.
    if references is not None and not failures.paths:
        errors = count_errors(references, [result.best_text for result in results.values()])
        print(errors.format_summary(), file=sys.stdout if args.output else sys.stderr)
    return failures.report_status()


def _prepare_output(args: argparse.Namespace) -> None:
    """Check `args.output`. For subtitles and cuts it is a directory, unless it has their suffix."""
    suffix = ".jsonl" if args.format == "cuts" else f".{args.format}"
    is_file = suffix in args.output.name.lower() or (
        is_stream(args.output) and not args.output.is_dir()
    )
    if args.format in (*SUBTITLE_FORMATS, "cuts") and not is_file:
        prepare_output_directory(args.output, [], overwrite=True)
    if args.format in SUBTITLE_FORMATS and args.output.is_dir():
        return
    if args.format == "cuts" and args.output.is_dir():
        args.output /= get_combined_filename("cuts")
    check_writable(args.output)
    inputs = [*args.emissions, *(value for name, value in vars(args).items() if name != "output")]
    if args.graph:
        inputs += map(args.graph.with_name, ["tokens.txt", "words.txt", "lexicon.txt"])
    inputs += [Path(args.hotwords)] if "hotwords" in args else []
    input_paths = (path for path in inputs if isinstance(path, Path) and path.exists())
    if args.output.is_file() and any(map(args.output.samefile, input_paths)):
        raise ValueError(f"--output {args.output} would overwrite an input file")


def _validate_format(utterances: dict[str, EmissionFile], args: argparse.Namespace) -> None:
    if args.format in SUBTITLE_FORMATS and len(utterances) > 1:
        if not (args.output and args.output.is_dir()):
            raise ValueError(f"--format {args.format} needs a file per utterance; pass -o DIR")
        if len({get_file_stem(Utterance(key, key)).casefold() for key in utterances}) < len(
            utterances
        ):
            raise ValueError("two utterance ids would get the same name in the output")
    if args.format not in _UNTIMED_FORMATS and not args.frame_shift:
        for file in dict.fromkeys(utterances.values()):
            if "frame_seconds" not in file.read_metadata():
                raise ValueError(
                    f"--format {args.format} needs --frame-shift, such as 0.02 for wav2vec2, "
                    f"because {file.path} does not store it"
                )


def _load_ctc_decoder(args: argparse.Namespace) -> _BatchDecoder:
    if args.words:
        raise ValueError("--words needs --graph")
    engine = Decoder(args.tokens, args.lm, args.lexicon, **resolve_options(args))._engine
    is_untimed = args.format in _UNTIMED_FORMATS
    build: Any = engine.results.build_nbest_texts if is_untimed else engine.results.build_hypotheses
    return lambda batch: engine.decode_batch(
        list(batch.values()), None, args.threads, build, list(batch)
    )


def _load_graph_decoder(args: argparse.Namespace) -> _BatchDecoder:
    for name, value in select_keys(vars(args), ["lexicon", "lm", *OPTIONS]).items():
        if value is not None and name not in GRAPH_OPTIONS:
            raise ValueError(f"{format_flag(name)} cannot be combined with --graph")
    # Unlike flags, a settings file may contain options that only the CTC search uses.
    options = select_keys(resolve_options(args), GRAPH_OPTIONS)
    decoder = GraphDecoder(args.graph, args.words, args.tokens, **options)
    return lambda batch: [
        [hypothesis.text for hypothesis in hypotheses]
        if args.format in _UNTIMED_FORMATS
        else hypotheses
        for hypotheses in decoder.decode_batch(
            list(batch.values()), threads=args.threads, names=list(batch)
        )
    ]


def _decode_utterances(
    utterances: dict[str, EmissionFile],
    decode_batch: _BatchDecoder,
    args: argparse.Namespace,
    failures: FileFailures,
) -> dict[str, _Result]:
    """Return results by utterance id. A file with an invalid utterance is omitted entirely."""
    results: dict[str, _Result] = {}

    def add_results(batch: dict[str, Array]) -> None:
        for (key, emissions), nbest in zip(batch.items(), decode_batch(batch), strict=True):
            results[key] = _format_result(key, nbest, utterances[key], len(emissions), args)

    with tqdm(total=len(utterances), unit="utt", leave=False, disable=None) as progress_bar:
        for batch in _read_batches(utterances, failures):
            try:
                add_results(batch)
            except ValueError:  # Retry each utterance alone, to attribute the error to a file.
                for key, emissions in batch.items():
                    if (path := utterances[key].path) not in failures.paths:
                        with failures.catch_errors(path), prefix_errors_with_utterance(key):
                            add_results({key: emissions})
            progress_bar.update(len(batch))
    return {
        key: result for key, result in results.items() if utterances[key].path not in failures.paths
    }


def _format_result(
    key: str, nbest: list[Any], file: EmissionFile, frame_count: int, args: argparse.Namespace
) -> _Result:
    has_ranks = getattr(args, "nbest", 1) > 1
    keys = [f"{key}-{rank}" if has_ranks else key for rank in range(1, len(nbest) + 1)]
    if args.format in _UNTIMED_FORMATS:
        lines = map("{} {}".format, keys, nbest) if args.format == "kaldi" else nbest
        return _Result(nbest[0], "".join(line.rstrip() + "\n" for line in lines))
    metadata = file.read_metadata()
    frame_seconds = args.frame_shift or metadata["frame_seconds"]
    utterance = Utterance(key, key, duration=round(frame_count * frame_seconds, 3))
    utterance = replace(utterance, **select_keys(metadata.get("utterance", {}), vars(utterance)))
    transcripts = (
        build_utterance_transcript(hypothesis, frame_seconds, replace(utterance, id=ranked_key))
        for ranked_key, hypothesis in zip(keys, nbest, strict=True)
    )
    return _Result(nbest[0].text, "".join(map(FORMATTERS[args.format], transcripts)))


def _read_batches(
    utterances: dict[str, EmissionFile], failures: FileFailures
) -> Iterator[dict[str, Array]]:
    batch, byte_count = {}, 0
    for key, file in utterances.items():
        if file.path not in failures.paths:
            with failures.catch_errors(file.path):
                batch[key] = file[key]
                byte_count += getattr(batch[key], "nbytes", 0)
        if byte_count >= _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_SIZE:
            yield batch
            batch, byte_count = {}, 0
    if batch:
        yield batch


def _write_results(
    results: dict[str, _Result], args: argparse.Namespace, failures: FileFailures
) -> None:
    """Write to `args.output` or standard output. Incomplete results never replace a file."""
    output = args.output
    lines = sort_results((result.formatted for result in results.values()), args.format)
    if not output:
        print("".join(lines), end="", flush=True)
    elif output.is_dir():
        for key, result in results.items():
            name = f"{get_file_stem(Utterance(key, key))}.{args.format}"
            write_text(output / name, result.formatted)
    elif results:
        if failures.paths and output.exists() and not is_stream(output):
            output = output.with_name(f"{output.name[:200]}.incomplete")
            failures.log_message(f"the transcripts of the remaining files are in {output}")
        write_blocks(output, ["".join(lines).encode()])
