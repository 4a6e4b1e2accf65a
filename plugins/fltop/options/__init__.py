"""The decoders' options, each declared once with its type, default, help text and range.

Validation, `Decoder`'s signature and docstring, the flags and the settings file derive from that.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, cleandoc, signature
from typing import Annotated, Any, NamedTuple, TypedDict, cast, get_args

from fltop.files.text import FilePath, read_text, write_text
from fltop.runtime.validation import check_count, check_number

HotwordSource = FilePath | Iterable[str] | Mapping[str, float | None]

# Defaults, tuned on the dev sets. See docs/benchmarks.md.
TOP_N, RELATIVE_THRESHOLD = 8, 0.001
RESTORE_TOP_N, HOTWORD_RESTORE_TOP_N = 32, 256
LM_WEIGHT, WORD_SCORE, HOTWORD_WEIGHT = 1.0, 0.0, 7.0
# A word in an unspaced script has one or two tokens, so the full LM weight causes deletions.
UNSPACED_LM_WEIGHT = 0.3

MAX_TOKENS = 1_000_000
MAX_FRAMES = 500_000_000
MAX_BEAM_SIZE = 1_000_000
MAX_WEIGHT = 1e6
MAX_HOTWORDS = 100_000
MAX_SPELLING_LENGTH = 1000

TOKEN_SCHEMES = (
    *("letters", "unspaced", "sentencepiece", "wav2letter", "wordpiece", "subword-nmt", "word-end"),
    *("byte-level", "icefall-bytes"),
)

_WEIGHT_RANGE = -MAX_WEIGHT, MAX_WEIGHT
_SETTINGS_VERSION = 1


class Option(NamedTuple):
    default: Any
    help: str
    min_value: float = 1  # Applies to floats. The minimum of an int is always 1.
    max_value: float = math.inf
    choices: tuple[str, ...] = ()
    is_setting: bool = True  # Whether a settings file may contain the option.
    has_flag: bool = True
    none_flag: str | None = None  # The value of the flag that means None.
    annotation: Any = None  # Copied from the TypedDict that declares the option.

    @property
    def value_type(self) -> type:
        """The first type in `annotation`, which determines the validation and the flag's type."""
        return (*get_args(self.annotation), self.annotation)[0]

    @property
    def description(self) -> str:
        text = self.help + (f": {' or '.join(self.choices)}" if self.choices else "")
        return text if self.default is None else f"{text} (default: {self.default})"

    def validate(self, name: str, value: Any) -> None:
        choices = (True, False) if self.value_type is bool else self.choices
        if value is None and type(None) in get_args(self.annotation):
            return
        if self.value_type is int:
            check_count(name, value, self.max_value)
        elif self.value_type is float:
            check_number(name, value, self.min_value, self.max_value)
        elif choices and value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


class PruningOptions(TypedDict, total=False):
    top_n: Annotated[
        int | None,
        Option(TOP_N, "FLToP's N: the maximum number of tokens per frame", none_flag="all"),
    ]
    relative_threshold: Annotated[
        float,
        Option(
            RELATIVE_THRESHOLD,
            "FLToP's R: the minimum probability of a token, relative to the frame's best",
            0,
            1,
        ),
    ]
    strict_pruning: Annotated[
        bool, Option(False, "apply the paper's rule exactly, and never restore a pruned token")
    ]


class SearchOptions(PruningOptions, total=False):
    """The options that can change without reloading a file."""

    beam_size: Annotated[
        int | None,
        Option(
            None,
            "a fixed limit on the hypotheses per frame; adaptive by default. nbest > 1 adds up to "
            "2 * max(nbest, 100) at an utterance's start, or with log_add raises it to 2 * nbest",
            max_value=MAX_BEAM_SIZE,
        ),
    ]
    beam_threshold: Annotated[
        float | None,
        Option(
            None,
            "a fixed limit on the score gap to the best hypothesis, to which nbest adds nothing; "
            "adaptive by default, or unlimited if nbest > 1 with beam_size or log_add",
            0,
        ),
    ]
    lm_weight: Annotated[
        float, Option(LM_WEIGHT, "the weight of the LM's log10 probabilities", *_WEIGHT_RANGE)
    ]
    word_score: Annotated[
        float, Option(WORD_SCORE, "the word insertion score, added per word", *_WEIGHT_RANGE)
    ]
    sil_score: Annotated[
        float, Option(0.0, "the score added per frame of the separator token", *_WEIGHT_RANGE)
    ]
    unk_score: Annotated[
        float | None,
        Option(None, "replaces word_score for an out-of-vocabulary word", -math.inf, MAX_WEIGHT),
    ]
    log_add: Annotated[
        bool, Option(False, "sum over a transcript's alignments instead of taking the maximum")
    ]
    nbest: Annotated[
        int, Option(1, "the number of hypotheses to return", max_value=10_000, is_setting=False)
    ]
    hotwords: Annotated[
        HotwordSource | None,
        Option(None, "the phrases to boost (contextual biasing)", is_setting=False),
    ]
    hotword_weight: Annotated[
        float,
        Option(
            HOTWORD_WEIGHT,
            "the weight of hotwords without an explicit one",
            -1000,
            1000,
            is_setting=False,
        ),
    ]
    warn_if_empty: Annotated[
        bool,
        Option(
            True, "log a warning if speech decodes to no words", is_setting=False, has_flag=False
        ),
    ]


class DecoderOptions(SearchOptions, total=False):
    """The search options, and those that control how the files are loaded."""

    blank: Annotated[
        str | int | None, Option(None, "the blank token's name or id, or append or prepend")
    ]
    separator: Annotated[
        str | int | None, Option(None, "the word separator's name or id, or append or prepend")
    ]
    token_scheme: Annotated[
        str | None, Option(None, "the tokenization scheme", choices=TOKEN_SCHEMES)
    ]
    language: Annotated[
        str | None, Option(None, "the language to select from a multilingual vocabulary")
    ]
    lm_unit: Annotated[
        str | None, Option(None, "the LM's modelling unit", choices=("word", "token", "token_id"))
    ]
    unk_word: Annotated[
        str,
        Option("<unk>", "the text of an out-of-vocabulary word", is_setting=False, has_flag=False),
    ]
    lm_vocabulary: Annotated[
        Sequence[str] | None,
        Option(
            None, "the words of an LM that does not list them", is_setting=False, has_flag=False
        ),
    ]


OPTIONS: dict[str, Option] = {
    name: option._replace(annotation=annotation)
    for name, hint in DecoderOptions.__annotations__.items()
    for annotation, option in [get_args(hint)]
}
DEFAULTS = cast(DecoderOptions, {name: option.default for name, option in OPTIONS.items()})
PRUNING_NAMES = tuple(PruningOptions.__annotations__)
SEARCH_NAMES = tuple(SearchOptions.__annotations__)
SETTING_NAMES = tuple(name for name, option in OPTIONS.items() if option.is_setting)


def validate_options(
    options: Mapping[str, Any], allowed: Iterable[str] = OPTIONS
) -> DecoderOptions:
    """Return a copy of `options`. Raise ValueError for a bad value, or a name not in `allowed`."""
    for name, value in options.items():
        if name not in allowed:
            raise ValueError(f"{name!r} is not one of these options: {', '.join(allowed)}")
        OPTIONS[name].validate(name, value)
    return cast(DecoderOptions, dict(options))


def select_keys(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def expand_signature(function: Callable[..., Any], options: Mapping[str, Option]) -> None:
    """Replace `**options` in the signature and docstring of `function`, for `help()`."""
    *explicit, _ = signature(function).parameters.values()
    parameters = [parameter.replace(annotation=Parameter.empty) for parameter in explicit] + [
        Parameter(name, Parameter.KEYWORD_ONLY, default=option.default)
        for name, option in options.items()
    ]
    vars(function)["__signature__"] = signature(function).replace(parameters=parameters)
    lines = "\n    ".join(f"{name}: {option.description}." for name, option in options.items())
    function.__doc__ = cleandoc(function.__doc__ or "").replace("**options", lines)


@dataclass(frozen=True)
class PruningRule:
    """Of a frame's `top_n` best tokens, keep those above `relative_threshold` times the best.

    The best token always survives, and ties go to the lower token id. `top_n=None` and
    `relative_threshold=0` each disable their condition. Unless `strict_pruning` is set, a search
    that cannot use the survivors may restore any of the frame's `restore_top_n` best tokens.
    """

    top_n: int | None = TOP_N
    relative_threshold: float = RELATIVE_THRESHOLD
    strict_pruning: bool = False
    restore_top_n: int = RESTORE_TOP_N

    def __post_init__(self) -> None:
        validate_options(select_keys(vars(self), PRUNING_NAMES))

    @property
    def log_threshold(self) -> float:
        """ln(`relative_threshold`): a survivor's score exceeds the best score plus this."""
        return math.log(self.relative_threshold) if self.relative_threshold else -math.inf

    def get_max_survivors(self, vocab_size: int) -> int:
        return 1 if self.relative_threshold == 1 else min(int(self.top_n or vocab_size), vocab_size)

    def get_max_restored(self, vocab_size: int) -> int:
        """Return the maximum number of tokens in a restored frame, or 0 if none is restorable."""
        max_survivors = self.get_max_survivors(vocab_size)
        if (
            self.strict_pruning
            or not self.restore_top_n
            or (max_survivors == vocab_size and not self.relative_threshold)
        ):
            return 0
        return min(max(self.restore_top_n, max_survivors if self.top_n else 0), vocab_size)


def read_settings(path: FilePath) -> DecoderOptions:
    """Return the validated options in a settings file: one JSON object with a "version" key."""
    text = read_text(path)
    try:
        options = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        if not isinstance(options, dict) or "version" not in options:
            raise ValueError(f'expected a JSON object with "version": {_SETTINGS_VERSION}')
        if (version := options.pop("version")) != _SETTINGS_VERSION:
            raise ValueError(f"this fltop reads version {_SETTINGS_VERSION}, not {version!r}")
        return validate_options(options, SETTING_NAMES)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid settings file: {error}") from None


def write_settings(path: FilePath, options: Mapping[str, Any]) -> None:
    max_float = sys.float_info.max  # JSON has no infinity.
    settings = {"version": _SETTINGS_VERSION} | {
        name: min(max(value, -max_float), max_float) if isinstance(value, float) else value
        for name, value in validate_options(options, SETTING_NAMES).items()
    }
    write_text(path, json.dumps(settings, indent=2, default=lambda scalar: scalar.item()) + "\n")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if result.setdefault(name, value) is not value:
            raise ValueError(f"{name!r} is set twice")
    return result
