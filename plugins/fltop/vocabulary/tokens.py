"""A model's token set: its tokenization scheme, its blank and its word separator.

A token has a *name*, as listed in the token file, and a *text*, which it adds to a transcript. The
scheme maps names to texts, in which a space is a word boundary. A byte that is only part of a UTF-8
character is escaped as a lone surrogate, as by Python's `surrogateescape`.

Whether a word may begin depends on a pair of adjacent tokens, and `Tokens` defines it for the text,
the lexicon, the LM, the hotwords and the word times:

- A word begins after a space, after a tag, and at the start of an utterance.
- A word may begin on either side of a character of an unspaced script.
- Between two ideographs, a subword model's boundary mark is no space, and may be inside a word.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count

import regex

from fltop.vocabulary.normalization import IDEOGRAPHIC, UNSPACED, is_special_token, is_unspaced

WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # sentencepiece's word boundary mark.
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # Byte fallback, in any scheme.
BLANK_NAME, SPACE_NAME = "<blk>", "<space>"  # For tokens that a file implies but does not list.
SEPARATOR_NAMES = ("|", " ", SPACE_NAME, "<sp>", "<spc>", "[space]")

# The fraction of names that must contain an ambiguous boundary mark for its scheme to be detected.
_MIN_MARKED_FRACTION, _MIN_MARKED_FRACTION_WITH_SEPARATOR = 0.02, 0.1
_MAX_EXTENDED_LATIN_LETTERS = 48  # No language uses more, so a larger set encodes bytes.

_BLANK = re.compile(r"(?:[<\[]|__)(?:(?:ctc[_-]?)?(?:blk|blank)|ctc)(?:[>\]]|__)|<b>|", re.I)
_PADDING = re.compile(r"[<\[](?:pad|eps|epsilon)[>\]]", re.I)
_AMBIGUOUS_BLANKS = ("-", "_")  # These count as blank only at index 0.
_MIN_SYMBOL_COUNT = 3

_TAG = re.compile(r"<\|.+\|>")  # Such as SenseVoice's language, emotion and event.
_SENTENCE_MARKER = re.compile(r"[<\[](?:/?s|[sbe]os|sos/eos|cls|sep|pad)[>\]]", re.I)
_ANNOTATION = re.compile(r"[<\[](?!(?:unk|oov)\W|0x)\w\S+[>\]]", re.I)  # Such as [noise] or <en>.

# An ideograph, or its escaped bytes: U+3000 to U+9FFF, and the supplementary planes 2 and 3.
_IDEOGRAPH = (
    rf"(?:{IDEOGRAPHIC.pattern}"
    "|(?:[\udce3-\udce9]|\udcf0[\udca0-\udcbf])[\udc80-\udcbf]{2})"
)
_IDEOGRAPH_EDGE = regex.compile(f"(?<=[^ ])(?={_IDEOGRAPH})|(?<={_IDEOGRAPH})(?=[^ ])", regex.V1)
_AFTER_IDEOGRAPHS = regex.compile(f"(?<={_IDEOGRAPH})(?!{_IDEOGRAPH})(?=[^ ])", regex.V1)
_CJK = rf"[{IDEOGRAPHIC.pattern}\u3001-\u303f\uff01-\uff20]"  # Adds full-width punctuation.
_SPACE_WITHIN_CJK = regex.compile(f"(?<={_CJK}) (?={_CJK})", regex.V1)
# A lead byte does not determine the script, so that of any long character counts as unspaced.
_BOUNDARY_CHARACTER = regex.compile(f"[ {UNSPACED.pattern}\udce0-\udcf4]", regex.V1)


@dataclass(frozen=True)
class Scheme:
    """A tokenizer's convention for word boundaries and bytes in token names."""

    name: str
    decode_name: Callable[[str], str] = field(default=str, compare=False)
    mark: re.Pattern[str] | None = None  # Matches the names that contain the boundary mark.
    marks_ends: bool = False  # The boundary follows its word instead of preceding it.
    splits_characters: bool = False  # A non-ASCII character may span several tokens.

    def get_text(self, name: str) -> str:
        if match := BYTE_TOKEN.fullmatch(name):
            return _decode_bytes(bytes.fromhex(match[1]))
        # A subword model has no separator token to put around an annotation.
        return f" {name} " if self.mark and _ANNOTATION.fullmatch(name) else self.decode_name(name)

    def is_tag(self, name: str) -> bool:
        """Return whether the token `name` describes the utterance instead of transcribing it."""
        return bool(_TAG.fullmatch(name) or (self.mark and _SENTENCE_MARKER.fullmatch(name)))

    def count_marked(self, names: Sequence[str]) -> int:
        return len(list(filter(self.mark.search, names))) if self.mark else 0


def decode_escaped_bytes(text: str) -> str:
    """Combine the escaped bytes in `text` into characters. Invalid sequences become U+FFFD."""
    return text if text.isascii() else encode_escaped_bytes(text).decode(errors="replace")


def encode_escaped_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def is_escaped_byte(character: str) -> bool:
    return "\udc80" <= character <= "\udcff"


def _decode_bytes(data: bytes) -> str:
    # A newline or a tab would break the lines and fields of a transcript file.
    return re.sub(rb"\s", b" ", data).decode(errors="surrogateescape")


def _build_byte_table(literals: Sequence[int], is_usable: Callable[[str], bool]) -> dict[str, int]:
    """Map characters to bytes. `literals` encode themselves; other bytes use U+0100 and above."""
    substitutes = filter(is_usable, map(chr, count(0x100)))
    return {chr(byte) if byte in literals else next(substitutes): byte for byte in range(0x100)}


_GPT2_BYTES = _build_byte_table([*range(33, 127), *range(161, 173), *range(174, 256)], bool)
_ICEFALL_BYTES = _build_byte_table(
    range(32, 127), lambda character: unicodedata.is_normalized("NFKC", character)
) | {WORD_START: ord(" ")}


def _decode_with_byte_table(byte_table: dict[str, int], name: str) -> str:
    if is_special_token(name) or not byte_table.keys() >= set(name):
        return name
    return _decode_bytes(bytes(map(byte_table.__getitem__, name)))


def _decode_wordpiece(name: str) -> str:
    return name[2:] if name.startswith("##") and name[2:] else f" {name.removeprefix(WORD_START)}"


def _decode_subword_nmt(name: str) -> str:
    return name[:-2] if name.endswith("@@") and name[:-2] else f"{name} "


def _replace_with_space(pattern: str) -> Callable[[str], str]:
    return partial(re.compile(pattern).sub, " ")


LETTERS = Scheme("letters")  # The separator token, if any, is the word boundary.
_SENTENCEPIECE = Scheme(
    "sentencepiece", _replace_with_space(WORD_START), re.compile(rf"^{WORD_START}|^ \S")
)
_ICEFALL = Scheme(
    "icefall-bytes",
    partial(_decode_with_byte_table, _ICEFALL_BYTES),
    _SENTENCEPIECE.mark,
    splits_characters=True,
)
_BYTE_LEVEL = Scheme(
    "byte-level",
    partial(_decode_with_byte_table, _GPT2_BYTES),
    re.compile("^Ġ."),
    splits_characters=True,
)
_AMBIGUOUS_SCHEMES = (  # Their marks can also be literal text.
    Scheme("wav2letter", _replace_with_space("^_"), re.compile(r"^_[^_]+$")),
    Scheme("wordpiece", _decode_wordpiece, re.compile("^##[^#]")),
    Scheme("subword-nmt", _decode_subword_nmt, re.compile("[^@]@@$"), marks_ends=True),
    Scheme(
        "word-end",
        _replace_with_space(f"(</w>|_EOW|{WORD_START})$"),
        re.compile(f"(</w>|_EOW|.{WORD_START})$"),
        marks_ends=True,
    ),
    _BYTE_LEVEL,
)
SCHEMES = {
    scheme.name: scheme
    for scheme in (LETTERS, Scheme("unspaced"), _SENTENCEPIECE, _ICEFALL, *_AMBIGUOUS_SCHEMES)
}


def detect_scheme(names: Sequence[str], has_separator: bool = False) -> Scheme:
    """Return the byte-level scheme that encodes `names`, or the one with the most frequent mark."""
    characters = set("".join([name for name in names if not is_special_token(name)]))
    if sum(character >= chr(0x100) for character in characters) > _MAX_EXTENDED_LATIN_LETTERS:
        for scheme, byte_table in (_BYTE_LEVEL, _GPT2_BYTES), (_ICEFALL, _ICEFALL_BYTES):
            if characters <= byte_table.keys():
                return scheme
    min_fraction = _MIN_MARKED_FRACTION_WITH_SEPARATOR if has_separator else _MIN_MARKED_FRACTION
    votes = {LETTERS: 0, _SENTENCEPIECE: _SENTENCEPIECE.count_marked(names)} | {
        scheme: marked_count
        for scheme in _AMBIGUOUS_SCHEMES
        if (marked_count := scheme.count_marked(names)) >= min_fraction * len(names)
    }
    return max(votes, key=votes.__getitem__)


@dataclass(frozen=True)
class Tokens:
    """A model's tokens. A token's id is its index in `names` and its column in the emissions."""

    names: list[str]
    ids: dict[str, int]  # Includes aliases. A repeated name has one of its ids.
    blank: int
    separator: int | None  # The token between words, which torchaudio calls silence.
    scheme: Scheme = LETTERS
    tags: tuple[int, ...] = ()  # The tokens that are no part of the text or of any word.
    duplicates: dict[int, int] = field(default_factory=dict)  # Each to the id that spellings use.

    @cached_property
    def silences(self) -> list[int]:
        """The tokens that may occur between words any number of times."""
        return [*self.tags] if self.separator is None else [self.separator, *self.tags]

    @cached_property
    def texts(self) -> list[str]:
        """The text of each token. `join_texts` combines them."""
        silences = set(self.silences)
        return [
            " " if self.duplicates.get(token, token) in silences else self.scheme.get_text(name)
            for token, name in enumerate(self.names)
        ]

    @cached_property
    def plain_texts(self) -> list[str]:
        """The texts of all tokens except blank, special tokens and fallback bytes."""
        return [
            text
            for token, (name, text) in enumerate(zip(self.names, self.texts, strict=True))
            if token != self.blank and not is_special_token(name)
        ]

    @cached_property
    def marks_words(self) -> bool:
        """Whether the model outputs word boundaries. If not, a word may begin at any token."""
        return self.separator is not None or any(" " in text for text in self.plain_texts)

    @cached_property
    def marks_starts(self) -> bool:
        """Whether a word's boundary is a mark on its first token."""
        return self.marks_words and self.separator is None and not self.scheme.marks_ends

    @cached_property
    def marks_ideographs(self) -> bool:
        """Whether ideographs can have boundary marks, as many recipes split them for training."""
        return self.scheme.mark is not None and (
            self.has_bytes or IDEOGRAPHIC.search("".join(self.names)) is not None
        )

    @cached_property
    def has_bytes(self) -> bool:
        return self.scheme.splits_characters or any(map(BYTE_TOKEN.fullmatch, self.names))

    @cached_property
    def boundary_before(self) -> list[bool]:
        """For each token, whether a word may begin with it, whichever token precedes it."""
        return [
            not self.marks_words or bool(_BOUNDARY_CHARACTER.match(text)) for text in self.texts
        ]

    @cached_property
    def boundary_after(self) -> list[bool]:
        """For each token, whether a word may begin after it, whichever token follows it."""
        return [text[-1:] == " " or is_unspaced(text[-1:]) for text in self.texts]

    def may_begin_word(self, previous_token: int, token: int) -> bool:
        return self.boundary_after[previous_token] or self.boundary_before[token]

    def may_omit_mark(self, word: str) -> bool:
        """Return whether `word` is also spelled without its mark, after `boundary_after` tokens."""
        return self.marks_starts and (word.isascii() or not _BOUNDARY_CHARACTER.match(word))

    def add_word_boundary(self, word: str) -> list[str]:
        """Return the texts that spell `word`, with the boundaries that the scheme puts in it."""
        if not self.marks_words:
            return [word]
        if word.isascii():
            return [f" {word}" if self.marks_starts else f"{word} "]
        text = decode_escaped_bytes(word)
        if self.separator is not None:  # The search also allows a separator between any two words.
            return [word if is_unspaced(text[-1]) else f"{word} "]
        # A tokenizer marks no ideographs, only the Latin words among them, or all of them.
        forms = [word, _AFTER_IDEOGRAPHS.sub(" ", word), _IDEOGRAPH_EDGE.sub(" ", word)]
        marked = [f" {form}" if self.marks_starts else f"{form} " for form in forms]
        is_mark_optional = is_unspaced(text[-1]) or (self.marks_starts and is_unspaced(text[0]))
        return list(dict.fromkeys(marked + forms * is_mark_optional))

    def join_texts(self, texts: Sequence[str]) -> str:
        """Return the transcript of the tokens whose `texts` these are."""
        text = decode_escaped_bytes("".join(texts)).strip(" ")
        if "  " in text:
            text = " ".join(filter(None, text.split(" ")))
        is_marked = self.marks_ideographs and not text.isascii()
        return _SPACE_WITHIN_CJK.sub("", text) if is_marked else text


def find_blank(names: Sequence[str]) -> int:
    """Return the index of blank in `names`. Raise ValueError if it is absent or ambiguous."""
    # <blank> takes precedence over <pad>, and <pad> over a hyphen.
    if candidates := _find_explicit_blanks(names):
        return _require_unique("blank", candidates, names)
    candidates = [index for index, name in enumerate(names) if _PADDING.fullmatch(name)]
    # fairseq's blank is <s> and torchaudio's is a hyphen, even if a padding token follows.
    if names[0] in _AMBIGUOUS_BLANKS or [name.lower() for name in names[:2]] == ["<s>", "<pad>"]:
        candidates.insert(0, 0)
    if not candidates:
        raise ValueError(
            "no token has a standard name for blank, such as <blk> or <pad>; pass blank= with its "
            "name or id, or 'prepend' or 'append' if the model has it before or after these tokens"
        )
    return _require_unique("blank", candidates, names)


def find_separator(names: Sequence[str], blank: int) -> int | None:
    """Return the index of the separator among the character tokens `names`, if there is one."""
    candidates = [index for index in find_named_separators(names) if index != blank]
    if len(candidates) > 1 and _has_symbols(names):
        candidates = [index for index in candidates if names[index] != "|"]
    elif (
        [names[index] for index in candidates] == ["|"]
        and _has_symbols(names)
        # The toolkits whose separator is | have a padding token, or a hyphen as blank.
        and not (names[0] in _AMBIGUOUS_BLANKS or any(map(_PADDING.fullmatch, names)))
    ):
        raise ValueError(
            "'|' could be the separator or a literal symbol; pass separator='|', or "
            "separator='append' if the model has a space after these tokens, or "
            "token_scheme='unspaced' if it has none"
        )
    if candidates:
        return _require_unique("separator", candidates, names)
    # An underscore is the separator if it is the only punctuation besides the apostrophe.
    punctuation = [
        index
        for index, name in enumerate(names)
        if index != blank and name != "'" and _get_category(name) in ("P", "S")
    ]
    return punctuation[0] if [names[index] for index in punctuation] == ["_"] else None


def find_named_separators(names: Sequence[str]) -> list[int]:
    subword_count = sum(len(name) > 1 and not is_special_token(name) for name in names)
    # Among subwords, "space" is an ordinary piece.
    standard = {*SEPARATOR_NAMES, "space"} if 2 * subword_count <= len(names) else SEPARATOR_NAMES
    # Of a repeated name, the last is the one that a toolkit appended to the user's dictionary.
    return sorted({name: i for i, name in enumerate(names) if name.lower() in standard}.values())


def lacks_blank(names: Sequence[str]) -> bool:
    """Return whether `names` has neither an explicit blank nor a padding token."""
    return not (_find_explicit_blanks(names) or any(map(_PADDING.fullmatch, names)))


def lacks_word_boundary(names: Sequence[str]) -> bool:
    """Return whether `names` has neither boundary marks nor an unambiguous separator."""
    separators = {names[index] for index in find_named_separators(names)}
    ambiguous = {"|"} if _has_symbols(names) else set()
    return detect_scheme(names) is LETTERS and separators <= ambiguous


def _find_explicit_blanks(names: Sequence[str]) -> list[int]:
    # PaddleOCR uses the bare word "blank", which can be a subword unless it is first or last.
    ends = sorted({0, len(names) - 1}) if names else []
    return [index for index, name in enumerate(names) if _BLANK.fullmatch(name)] or [
        index for index in ends if names[index].lower() == "blank"
    ]


def _has_symbols(names: Sequence[str]) -> bool:
    """Return whether `names` has symbols such as + and $, so that | may be literal too."""
    return sum(_get_category(name) == "S" and name != "|" for name in names) >= _MIN_SYMBOL_COUNT


def _get_category(name: str) -> str | None:
    """Return the major Unicode category of `name`, or None unless it is a single character."""
    return unicodedata.category(name)[0] if len(name) == 1 else None


def _require_unique(role: str, candidates: list[int], names: Sequence[str]) -> int:
    if len(candidates) > 1:
        choices = " or ".join(repr(names[index]) for index in candidates)
        raise ValueError(f"the {role} token could be {choices}; pass {role}=")
    return candidates[0]
