"""`fltop lm`: train an n-gram language model, or compile one to a KenLM binary."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from fltop.files.compressed import prefix_errors_with_path, read_blocks, write_blocks
from fltop.lm.arpa import read_arpa
from fltop.lm.kenlm_binary import serialize_binary
from fltop.lm.training import read_corpus, train_arpa, validate_training_options
from fltop.options import DEFAULTS
from fltop.options.flags import add_flags, resolve_options
from fltop.vocabulary.token_formats import load_tokens, read_pretrained_tokens
from fltop.vocabulary.tokens import Tokens
from fltop.vocabulary.training_text import transliterate_corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)

    summary = "train an n-gram model on text"
    train_parser = subparsers.add_parser("train", help=summary, description=summary)
    add = train_parser.add_argument
    add(
        "inputs",
        metavar="TEXT",
        type=_parse_input_path,
        nargs="+",
        help="one sentence per line; - is stdin",
    )
    add("-o", "--out", type=Path, required=True, help="lm.arpa, lm.arpa.gz, or lm.bin for a binary")
    add("--order", type=int, default=4, help="maximum n-gram order (default: 4)")
    add(
        "--prune",
        metavar="COUNT",
        type=int,
        nargs="+",
        default=[],
        help="per order, prune n-grams with at most this count; `0 1` keeps all unigrams",
    )
    add = train_parser.add_mutually_exclusive_group().add_argument
    add("--tokens", type=Path, help="first normalize the text to these tokens' alphabet and case")
    add("--model", help="like --tokens, with the name or directory of a Hugging Face model")
    add_flags(train_parser, ["blank", "separator", "token_scheme", "language"])

    summary = "convert an ARPA file to a KenLM binary, which loads without parsing"
    add = subparsers.add_parser("compile", help=summary, description=summary).add_argument
    add(
        "inputs",
        metavar="ARPA",
        type=_parse_input_path,
        nargs=1,
        help="plain or compressed; - is stdin",
    )
    add("-o", "--out", type=Path, required=True, help="such as lm.bin")


def run_command(args: argparse.Namespace) -> None:
    if args.out.is_file() and any(map(args.out.samefile, args.inputs)):
        raise ValueError(f"--out {args.out} would overwrite an input file")
    # Both are generators, so `write_blocks` rejects an unwritable output before any work is done.
    write_blocks(args.out, _train_lm(args) if args.action == "train" else _compile_lm(*args.inputs))


def _parse_input_path(argument: str) -> Path:
    return Path("/dev/stdin" if argument == "-" else argument)


def _train_lm(args: argparse.Namespace) -> Iterable[bytes | memoryview]:
    validate_training_options(args.order, args.prune)
    tokens, corpus = _load_optional_tokens(args), read_corpus(args.inputs)
    corpus = transliterate_corpus(corpus, tokens) if tokens else corpus
    arpa_blocks = train_arpa(corpus, args.order, args.prune)
    is_binary = args.out.suffix in (".bin", ".binary")
    yield from serialize_binary(read_arpa(arpa_blocks)) if is_binary else arpa_blocks


def _load_optional_tokens(args: argparse.Namespace) -> Tokens | None:
    options = DEFAULTS | resolve_options(args)
    blank, separator, scheme = options["blank"], options["separator"], options["token_scheme"]
    if args.model:
        pretrained = read_pretrained_tokens(args.model, options["language"])
        return load_tokens(
            pretrained.names,
            blank or pretrained.blank_candidates[0],  # All candidates give the same text.
            separator or pretrained.separator,
            scheme,
        )
    if args.tokens:
        return load_tokens(args.tokens, blank, separator, scheme, language=options["language"])
    if options != DEFAULTS:
        raise ValueError(
            "--blank, --separator, --token-scheme and --language need --tokens or --model"
        )
    return None


def _compile_lm(arpa_path: Path) -> Iterable[bytes | memoryview]:
    with prefix_errors_with_path(arpa_path):
        model = read_arpa(read_blocks(arpa_path))
    yield from serialize_binary(model)
