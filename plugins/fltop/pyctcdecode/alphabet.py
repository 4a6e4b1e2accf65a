"""pyctcdecode's normalized labels, which transformers and saved decoders rely on."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable

from fltop.vocabulary.normalization import is_special_token
from fltop.vocabulary.tokens import WORD_START, Tokens

BPE_TOKEN = WORD_START
UNK_TOKEN = "\N{DOUBLE QUESTION MARK}"
UNK_BPE_TOKEN = f"{BPE_TOKEN}{UNK_TOKEN}{BPE_TOKEN}"
BLANK_TOKEN_PTN, UNK_TOKEN_PTN = (re.compile(rf"(?i)[<\[]{name}[>\]]$") for name in ("pad", "unk"))
SPECIAL_TOKEN_PTN = re.compile(r"[<\[].+[>\]]$")

_MAX_UNCOVERED_FRACTION = 0.2

logger = logging.getLogger("fltop")


class Alphabet:
    """A label for each column of the logits. Blank is "", and a space or ▁ separates words.

    Args:
        labels: the normalized labels. `build_alphabet` normalizes a model's labels.
        is_bpe: whether they are word pieces.

    Example:
        Alphabet.build_alphabet(["<pad>", "|", "a"]).labels  # ["", " ", "a"]
    """

    is_bpe = False
    # A label such as <pad> is taken for blank, but the model may have a blank column after it.
    allows_extra_blank = True

    def __init__(self, labels: Iterable[str], is_bpe: bool) -> None:
        self._labels, self.is_bpe = list(labels), is_bpe

    @property
    def labels(self) -> list[str]:
        return self._labels.copy()

    @classmethod
    def build_alphabet(cls, labels: Iterable[str]) -> "Alphabet":
        """Normalize a model's `labels`. If none is a blank, append one."""
        labels = list(labels)
        if invalid := [label for label in labels if not isinstance(label, str)]:
            raise ValueError(f"labels must be strings, got {invalid[0]!r}")
        if duplicates := [label for label, count in Counter(labels).items() if count > 1]:
            raise ValueError(f"the label {duplicates[0]!r} is listed twice")
        has_explicit_blank = "" in labels
        is_bpe = any(label.startswith(("##", BPE_TOKEN)) for label in labels)
        if is_bpe and (invalid := [label for label in labels if " " in label]):
            raise ValueError(f"word piece labels must not contain a space, got {invalid[0]!r}")
        if any(label.startswith("##") for label in labels):
            labels = list(map(_convert_wordpiece_label, labels))
        labels = ["" if BLANK_TOKEN_PTN.match(label) else label for label in labels]
        for alias, normalized in () if is_bpe else (("|", " "), ("_", "")):
            if normalized not in labels:
                labels = [normalized if label == alias else label for label in labels]
        unknown = UNK_BPE_TOKEN if is_bpe else UNK_TOKEN
        labels = [unknown if UNK_TOKEN_PTN.match(label) else label for label in labels]
        alphabet = cls(labels if "" in labels else [*labels, ""], is_bpe)
        alphabet.allows_extra_blank = "" in labels and not has_explicit_blank
        return alphabet

    @classmethod
    def from_tokens(cls, tokens: Tokens) -> "Alphabet":
        """Build an alphabet from `tokens`, whose blank and separator may have any names."""
        special_labels = {tokens.separator: " ", tokens.blank: ""}
        labels = [special_labels.get(index, name) for index, name in enumerate(tokens.names)]
        return cls(labels, tokens.marks_words and tokens.separator is None)

    def dumps(self) -> str:
        """Return the contents of `alphabet.json`."""
        return json.dumps({"labels": self._labels, "is_bpe": self.is_bpe})

    @classmethod
    def loads(cls, s: str) -> "Alphabet":
        """Parse the JSON string `s` that `dumps` returned."""
        match json.loads(s):
            case {"labels": list(labels), "is_bpe": bool(is_bpe), **extra} if not extra:
                if all(isinstance(label, str) for label in labels) and "" in labels:
                    return cls(labels, is_bpe)
        raise ValueError('expected only "is_bpe" (a boolean) and "labels" (strings, "" for blank)')


def verify_alphabet_coverage(alphabet: Alphabet, unigrams: Collection[str]) -> None:
    """Log a warning if the labels of `alphabet` lack many of the characters in `unigrams`."""
    characters = set("".join(unigrams))
    uncovered = characters.difference(*alphabet.labels)
    if len(uncovered) > _MAX_UNCOVERED_FRACTION * len(characters):
        logger.warning(
            "the labels lack %d of the unigrams' %d characters", len(uncovered), len(characters)
        )


def _convert_wordpiece_label(label: str) -> str:
    """Convert `label` from WordPiece (## continues a word) to SentencePiece (▁ starts a word)."""
    if label.startswith("##"):
        return label[2:]
    is_special = label in ("", BPE_TOKEN, UNK_BPE_TOKEN) or is_special_token(label)
    return label if is_special else BPE_TOKEN + label
