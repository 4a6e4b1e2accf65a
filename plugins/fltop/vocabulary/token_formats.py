"""Loading tokens from each toolkit's file format, and writing them as a symbol table."""

import ast
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from fltop.files.hub import resolve_model_directory
from fltop.files.text import FilePath, read_json, read_json_object, read_text, split_fields
from fltop.options import MAX_TOKENS
from fltop.vocabulary.normalization import is_special_token
from fltop.vocabulary.tokens import (
    BLANK_NAME,
    LETTERS,
    SCHEMES,
    SEPARATOR_NAMES,
    SPACE_NAME,
    Tokens,
    detect_scheme,
    find_blank,
    find_named_separators,
    find_separator,
    lacks_blank,
    lacks_word_boundary,
)

TokenSource = FilePath | Sequence[str] | Mapping[str, int] | Mapping[str, Mapping[str, int]]
TokenRows = list[list[str]]  # For each token in id order: its name, followed by its aliases.

DISAMBIGUATION_SYMBOL = re.compile(r"#\d+")  # Kaldi's symbols, which occur only in graphs.

_FAIRSEQ_SPECIAL_ROWS = [["<s>", BLANK_NAME], ["<pad>"], ["</s>"], ["<unk>"]]
_ESCAPE = r"""\\[\\'"nrtxuU]"""  # The escape sequences that `repr` produces.
_QUOTED = rf"""'(?:[^'\\]|{_ESCAPE})*'|"(?:[^"\\]|{_ESCAPE})*\""""
_SPEECHBRAIN_LINE = re.compile(rf"\s*({_QUOTED})\s+=>\s+({_QUOTED}|[0-9]+)\s*")
_COMMENT = re.compile(r"#\s+\S+\s+\S")  # A shorter line may be the token # with an id or alias.

_TOKENIZER_FILES = "tokenizer*.json", "vocab.json", "*_tokens*.json"


def load_tokens(
    source: TokenSource,
    blank: str | int | None = None,
    separator: str | int | None = None,
    scheme: str | None = None,
    *,
    language: str | None = None,
    torchaudio_compatible: bool = False,
) -> Tokens:
    """Load a token set. `blank`, `separator` and `scheme` are detected if they are None.

    Args:
        source: a token file, a list of names, or a mapping from names to ids.
        blank: a name or an id, or "prepend" or "append" to add a token that `source` lacks.
        separator: the same for the word separator.
        scheme: a key of `SCHEMES`.
        language: selects one vocabulary of a multilingual `source`.
        torchaudio_compatible: add no implied tokens, and give tags and repeated names no meaning.
    """
    rows = read_tokens(source, language=language, torchaudio_compatible=torchaudio_compatible)
    if _is_insertion(separator, rows):
        rows.insert(0 if separator == "prepend" else len(rows), [SPACE_NAME])
        separator = (0 if separator == "prepend" else len(rows) - 1) + (blank == "prepend")
    if _is_insertion(blank, rows):
        rows.insert(0 if blank == "prepend" else len(rows), [BLANK_NAME])
        blank = 0 if blank == "prepend" else -1
    names, ids = [row[0] for row in rows], _index_names(rows)
    if blank is None:
        blank = find_blank([BLANK_NAME if BLANK_NAME in row else row[0] for row in rows])
    blank_id = _resolve_id("blank", blank, ids, len(names))
    non_blank = names[:blank_id] + names[blank_id + 1 :]
    token_scheme = (
        SCHEMES[scheme]
        if scheme
        else detect_scheme(non_blank, has_separator=bool(find_named_separators(non_blank)))
    )
    if separator is not None:
        separator_id: int | None = _resolve_id("separator", separator, ids, len(names))
    else:
        separator_id = find_separator(names, blank_id) if token_scheme is LETTERS else None
    # A lexicon may use another name for the separator, and must do so if its name is a space.
    if separator_id is not None and (names[separator_id] == " " or not torchaudio_compatible):
        ids = dict.fromkeys(SEPARATOR_NAMES, separator_id) | ids
    separator_id = None if separator_id == blank_id else separator_id
    if torchaudio_compatible:
        return Tokens(names, ids, blank_id, separator_id, token_scheme)

    non_blank_ids = [token for token in range(len(names)) if token != blank_id]
    # Blank may share its name with a character, such as a hyphen.
    ids |= {names[token]: token for token in reversed(non_blank_ids)}
    if separator_id is not None:
        ids |= dict.fromkeys([" ", names[separator_id]], separator_id)
    tags = [token for token in non_blank_ids if token_scheme.is_tag(names[token])]
    return Tokens(
        names,
        ids,
        blank_id,
        separator_id,
        token_scheme,
        tags=tuple(token for token in tags if token != separator_id),
        duplicates={
            token: ids[names[token]] for token in non_blank_ids if ids[names[token]] != token
        },
    )


def _is_insertion(option: str | int | None, rows: TokenRows) -> bool:
    return option in ("prepend", "append") and [option] not in rows


def _index_names(rows: TokenRows) -> dict[str, int]:
    """Map each name and alias to the first row that has it."""
    ids: dict[str, int] = {}
    for index, row in enumerate(rows):
        for name in row:
            ids.setdefault(name, index)
    return ids


def _resolve_id(role: str, token: str | int, ids: dict[str, int], vocab_size: int) -> int:
    if isinstance(token, str) and token in ids:
        return ids[token]
    if isinstance(token, str) and re.fullmatch(r"-?[0-9]+", token):  # An id from a flag.
        token = int(token)
    if isinstance(token, Integral) and -vocab_size <= int(token) < vocab_size:
        return int(token) % vocab_size
    hint = f"; {role}='append' adds it after them" * (token == vocab_size)
    raise ValueError(f"the {role} token {token!r} is not among the {vocab_size} tokens{hint}")


def read_tokens(
    source: TokenSource, *, language: str | None = None, torchaudio_compatible: bool = False
) -> TokenRows:
    """Return the names of the tokens in `source`. The arguments are those of `load_tokens`."""
    if isinstance(source, str | os.PathLike):
        rows = _read_file(Path(source), language, torchaudio_compatible)
    elif isinstance(source, Mapping):
        rows = _parse_mapping(source, "the token mapping", language)
    else:
        rows = [[name] for name in source]
    if invalid := [row[0] for row in rows if not isinstance(row[0], str)]:
        raise ValueError(f"tokens must be strings, not {invalid[0]!r}")
    _check_vocab_size(len(rows))
    return rows


def _check_vocab_size(vocab_size: int) -> None:
    if not 2 <= vocab_size <= MAX_TOKENS:
        raise ValueError(f"there must be 2 to {MAX_TOKENS:,} tokens, not {vocab_size:,}")


def _read_file(path: Path, language: str | None, torchaudio_compatible: bool) -> TokenRows:
    suffix = path.suffix.lower()
    if suffix == ".model" or path.name == "tokenizer.ckpt":  # The latter is SpeechBrain's name.
        return _read_sentencepiece_model(path)
    if suffix in (".yaml", ".yml", ".nemo"):
        raise ValueError(f"{path} describes a whole model; pass its list of tokens, or their file")
    if suffix == ".json":
        return _read_json_tokens(path, language)
    text = read_text(path)
    lines = text.split("\n")
    line_fields = list(map(split_fields, lines))
    rows = list(filter(None, line_fields))
    if suffix == ".vocab":  # sentencepiece's `piece score` lines.
        return [row[:1] for row in rows]
    if _SPEECHBRAIN_LINE.match(text):
        return _parse_speechbrain_labels(lines, path)
    if 2 * sum(map(_is_symbol_and_number, rows)) > len(rows):
        pairs = _parse_symbol_lines(lines, line_fields, path)
        return _interpret_symbol_table(pairs, path, torchaudio_compatible)
    if any(map(_COMMENT.match, lines)) and not torchaudio_compatible:
        return _parse_deepspeech_alphabet(lines)
    space_is_token = lacks_word_boundary([row[0] for row in rows])
    return [
        fields or [line]
        for line, fields in zip(lines, line_fields, strict=True)
        if fields or line == "\t" or (line == " " and space_is_token)
    ]


def _is_symbol_and_number(fields: list[str]) -> bool:
    return len(fields) == 2 and fields[1].isdecimal()


def _parse_symbol_lines(
    lines: list[str], line_fields: list[list[str]], path: Path
) -> list[tuple[str, int]]:
    pairs = []
    for line_number, (line, fields) in enumerate(zip(lines, line_fields, strict=True), 1):
        if len(fields) == 1 and line[0] in " \t":  # The symbol is white space.
            fields = [line[0], *fields]
        if _is_symbol_and_number(fields):
            pairs.append((fields[0], int(fields[1])))
        elif fields:
            raise ValueError(f"{path}, line {line_number}: expected `symbol id`, found {line!r}")
    return pairs


def _interpret_symbol_table(
    pairs: list[tuple[str, int]], path: Path, torchaudio_compatible: bool
) -> TokenRows:
    """Order the (symbol, number) `pairs` by id, adding the tokens that their toolkit implies."""
    rows, numbers = [[name] for name, _ in pairs], [number for _, number in pairs]
    are_ids = sorted(numbers) == list(range(len(numbers)))
    if torchaudio_compatible and not are_ids:  # torchaudio uses only the order of the lines.
        return rows
    if not torchaudio_compatible and lacks_blank([name for name, _ in pairs]):
        are_counts = numbers == sorted(numbers, reverse=True) and not are_ids
        if are_counts or (path.match("dict.*.txt") and ["<unk>"] not in rows):
            return [*map(list, _FAIRSEQ_SPECIAL_ROWS), *rows]
        if numbers == list(range(1, len(numbers) + 1)):  # EESEN's units, or ESPnet 1's.
            return [[BLANK_NAME], *rows] + [["<eos>"]] * (rows[0] == ["<unk>"])
    rows = _sort_by_id(pairs, path)
    while rows and DISAMBIGUATION_SYMBOL.fullmatch(rows[-1][0]):
        rows.pop()
    # In Kaldi's graphs label 0 is epsilon, so a blank with label 1 is the model's output 0.
    is_kaldi_table = len(rows) < len(pairs) and rows[:1] == [["<eps>"]] and len(rows) > 1
    return rows[1:] if is_kaldi_table and not lacks_blank(rows[1]) else rows


def _parse_deepspeech_alphabet(lines: list[str]) -> TokenRows:
    names = [
        line.strip(" \t").replace("\\#", "#") or " "
        for line in lines
        if line and not line.startswith("#")
    ]
    return [[name] for name in names + [BLANK_NAME] * lacks_blank(names)]


def _parse_speechbrain_labels(lines: list[str], path: Path) -> TokenRows:
    """Parse `'label' => id` lines. After a line of `=`, the encoder's settings have that form."""
    sections: list[list[tuple[Any, Any]]] = [[]]
    for line_number, line in enumerate(lines, 1):
        if line.startswith("=="):
            sections.append([])
        elif line.strip():
            try:
                match = _SPEECHBRAIN_LINE.fullmatch(line)
                label, value = map(ast.literal_eval, match.groups() if match else ())
            except (ValueError, SyntaxError):
                raise ValueError(
                    f"{path}, line {line_number}: expected `'label' => id`, found {line!r}"
                ) from None
            sections[-1].append((label, value))
    blank = dict(sections[-1]).get("blank_label")
    return [row + [BLANK_NAME] * (row == [blank]) for row in _sort_by_id(sections[0], path)]


def _read_json_tokens(path: Path, language: str | None) -> TokenRows:
    match read_json(path):
        case list(names) | {"labels": list(names)}:  # The latter is pyctcdecode's alphabet.
            return [[name] for name in names]
        case {"model": {"vocab": vocabulary}, "added_tokens": list(added_tokens)}:
            return _parse_tokenizer(vocabulary, added_tokens, path)
        case dict(mapping):
            return _parse_mapping(mapping, path, language)
    raise ValueError(f"{path} must map tokens to ids, or list them")


def _parse_tokenizer(vocabulary: Any, added_tokens: list[Any], path: Path) -> TokenRows:
    try:
        if isinstance(vocabulary, list):  # A unigram model's (piece, score) pairs.
            names = {index: piece for index, (piece, _) in enumerate(vocabulary)}
        else:
            names = {index: name for name, index in vocabulary.items()}
        names |= {token["id"]: token["content"] for token in added_tokens}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is not a valid Hugging Face tokenizer") from None
    return _sort_by_id([(name, index) for index, name in names.items()], path)


def _parse_mapping(mapping: Mapping[str, Any], origin: FilePath, language: str | None) -> TokenRows:
    """Parse {name: id}, or MMS's {language: {name: id}}. `origin` prefixes error messages."""
    if mapping and all(isinstance(value, Mapping) for value in mapping.values()):
        if language is None and len(mapping) == 1:
            [language] = mapping
        if language is None or language not in mapping:
            languages = ", ".join(map(str, list(mapping)[:10])) + ", ..." * (len(mapping) > 10)
            raise ValueError(
                f"{origin} has the tokens of {languages}; pass one of them as language="
            )
        mapping = mapping[language]
    return _sort_by_id(mapping.items(), origin)


def _read_sentencepiece_model(path: Path) -> TokenRows:
    try:
        import sentencepiece
    except ImportError:
        raise ImportError(f"reading {path} needs the sentencepiece package") from None
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:
        raise ValueError(f"{path} is not a sentencepiece model") from None
    return [[model.id_to_piece(index)] for index in range(model.get_piece_size())]


def _sort_by_id(pairs: Collection[tuple[str, int]], origin: FilePath) -> TokenRows:
    for name, token_id in pairs:
        if not isinstance(token_id, Integral):
            raise ValueError(f"{origin}: the id of {name!r} must be an integer, not {token_id!r}")
    pairs = sorted(pairs, key=lambda pair: pair[1])
    for expected_id, (name, token_id) in enumerate(pairs):
        if token_id != expected_id:
            raise ValueError(
                f"{origin}: token ids must be consecutive from 0, "
                f"but {name!r} has id {token_id} instead of {expected_id}"
            )
    return [[name] for name, _ in pairs]


@dataclass(frozen=True)
class PretrainedTokens:
    names: list[str]  # One for each output of the network.
    blank_candidates: tuple[int, ...]  # Several if the files are ambiguous.
    separator: str | None
    language: str | None  # None unless the model has one vocabulary per language.
    are_phonemes: bool  # The transcript has a space between any two tokens.
    lowercases_output: bool  # The names are in upper case, and the transcript in lower case.

    @property
    def output_names(self) -> list[str]:
        """`names` in the letter case of the transcript. A lexicon uses `names` instead."""
        lowered = [
            name if is_special_token(name) or name == self.separator else name.lower()
            for name in self.names
        ]
        are_distinct = len(set(lowered)) == len(lowered)
        return lowered if self.lowercases_output and are_distinct else self.names

    @property
    def blank(self) -> int:
        if len(self.blank_candidates) > 1:
            raise ValueError(
                "the model's blank is '<s>' if fairseq trained it, and '<pad>' if transformers "
                "did; pass blank="
            )
        return self.blank_candidates[0]


def read_pretrained_tokens(model: FilePath, language: str | None = None) -> PretrainedTokens:
    """Read the tokens of a Hugging Face CTC model, without importing torch or transformers.

    `model` is a hub id or a directory. `language` selects one vocabulary of a model such as MMS.
    """
    directory = resolve_model_directory(model, _TOKENIZER_FILES)
    try:
        return _read_model_directory(directory, language)
    except (TypeError, KeyError, IndexError, AttributeError) as error:
        raise ValueError(f"{model} has a damaged tokenizer or configuration: {error!r}") from None


def _read_model_directory(directory: Path, language: str | None) -> PretrainedTokens:
    config = read_json_object(directory / "config.json")
    if config.get("is_encoder_decoder"):
        raise ValueError(f"{directory} is a {config['model_type']} model, not a CTC model")
    settings = read_json_object(directory / "special_tokens_map.json")
    settings |= read_json_object(directory / "tokenizer_config.json")
    # wav2vec2's character tokenizer has vocab.json. The tokenizers library writes tokenizer.json.
    if has_vocab_json := (directory / "vocab.json").exists():
        vocabulary = read_json_object(directory / "vocab.json")
    elif (directory / "tokenizer.json").exists():
        rows = read_tokens(directory / "tokenizer.json")
        vocabulary = {row[0]: index for index, row in enumerate(rows)}
    else:
        raise ValueError(f"{directory} has no tokens: it lacks both vocab.json and tokenizer.json")
    legacy_added_tokens = read_json_object(directory / "added_tokens.json")
    added_tokens = {index: name for name, index in legacy_added_tokens.items()} | {
        int(index): token["content"]
        for index, token in settings.get("added_tokens_decoder", {}).items()
    }

    if any(isinstance(value, dict) for value in vocabulary.values()):
        language = language or settings.get("target_lang")
        names = [row[0] for row in read_tokens(vocabulary, language=language)]
        defaults = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
        names += filter(None, (_get_special_token(settings, *item) for item in defaults.items()))
        name_by_id = dict(enumerate(dict.fromkeys(names)))
        config = {}  # Its vocab_size and blank do not apply to this language's output layer.
    elif language is None:
        name_by_id = added_tokens | {index: name for name, index in vocabulary.items()}
    else:
        raise ValueError(f"{directory} has one vocabulary, so it takes no language: {language!r}")

    names = _name_outputs(name_by_id, config.get("vocab_size") or max(name_by_id) + 1)
    pad_token = _get_special_token(settings, "pad", "<pad>")
    delimiter = _get_special_token(settings, "word_delimiter", "|" if has_vocab_json else None)
    return PretrainedTokens(
        names,
        _find_blank_candidates(names, config, pad_token),
        delimiter if delimiter in names else None,
        language,
        are_phonemes=settings.get("tokenizer_class") == "Wav2Vec2PhonemeCTCTokenizer",
        lowercases_output=bool(settings.get("do_lower_case")),
    )


def _get_special_token(settings: dict[str, Any], role: str, default: str | None) -> str | None:
    token = settings.get(f"{role}_token", default)
    return token["content"] if isinstance(token, dict) else token


def _name_outputs(name_by_id: dict[int, str], vocab_size: int) -> list[str]:
    """Return `vocab_size` names. A tokenizer may be smaller or larger than its network."""
    _check_vocab_size(vocab_size)
    return [name_by_id.get(index, f"<unused{index}>") for index in range(vocab_size)]


def _find_blank_candidates(
    names: list[str], config: dict[str, Any], pad_token: str | None
) -> tuple[int, ...]:
    """Return the blank of transformers' CTC loss, or that of fairseq for a converted model."""
    blank: Any = config.get("blank_token_id")
    if blank is None:
        blank = config.get("pad_token_id")
        if blank is None and pad_token in names:
            blank = names.index(pad_token)
        # fairseq's padding id is 1, but its blank is 0. transformers' converter swaps the names.
        if blank == 1 and names[:2] == ["<pad>", "<s>"]:
            return (0,)
        if blank == 1 and names[:2] == ["<s>", "<pad>"]:
            return 0, 1
    if not (isinstance(blank, int) and 0 <= blank < len(names)):
        raise ValueError(f"the model's blank, {blank}, is not among its {len(names)} tokens")
    return (blank,)


def format_token_table(names: list[str], blank: int, separator: str | None) -> str:
    """Return `symbol id` lines, in which `load_tokens` detects the same `blank` and `separator`.

    Those two are renamed to <blk> and | if their `names` would be misdetected.
    """
    separator_id = None if separator is None else names.index(separator)
    symbols = [_escape_name(name) for name in names]
    if not _are_detected(symbols, blank, separator_id):
        symbols[blank] = BLANK_NAME
    if separator_id is not None and not _are_detected(symbols, blank, separator_id):
        symbols[separator_id] = "|"
    return "".join(f"{symbol} {index}\n" for index, symbol in enumerate(symbols))


def _escape_name(name: str) -> str:
    standard_name = {" ": SPACE_NAME, "": BLANK_NAME}.get(name)
    return standard_name or re.sub(r"[ \t\r\n]", lambda match: f"<0x{ord(match[0]):02X}>", name)


def _are_detected(symbols: list[str], blank: int, separator: int | None) -> bool:
    try:
        tokens = load_tokens(symbols)
    except ValueError:
        return False
    return tokens.blank == blank and separator in (None, tokens.separator)
