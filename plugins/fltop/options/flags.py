"""Command-line flags for the decoders' options."""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from fltop.options import OPTIONS, DecoderOptions, read_settings, select_keys, validate_options


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    """Add a flag for each option in `names`. An omitted flag sets no attribute."""
    group = parser.add_argument_group("decoding", argument_default=argparse.SUPPRESS)
    for name, option in ((name, OPTIONS[name]) for name in names if OPTIONS[name].has_flag):
        keywords: dict[str, Any] = {"type": option.value_type, "help": option.description}
        if option.value_type is bool:
            keywords = {"action": "store_true", "help": option.help}
        elif option.none_flag:
            keywords["type"] = partial(_parse_optional_count, option.none_flag)
            keywords["help"] += f"; '{option.none_flag}' sets no limit"
        group.add_argument(format_flag(name), **keywords)


def add_settings_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--settings", type=Path, help="a settings file from `fltop tune`; flags override it"
    )


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def resolve_options(args: argparse.Namespace) -> DecoderOptions:
    """Return the options in the file `args.settings`, if any, overridden by the flags in `args`."""
    settings = read_settings(args.settings) if getattr(args, "settings", None) else {}
    return validate_options({**settings, **select_keys(vars(args), OPTIONS)})


def _parse_optional_count(none_flag: str, text: str) -> int | None:
    if not text.isdecimal() and text.lower() != none_flag:
        raise argparse.ArgumentTypeError(f"expected an integer or '{none_flag}', not {text!r}")
    return int(text) if text.isdecimal() else None
