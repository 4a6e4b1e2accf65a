"""The immutable inputs of a CTC search, which threads share: the trie and the words' scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fltop.lm import LanguageModel
from fltop.lm.callback import CallbackModel
from fltop.lm.tables import UNKNOWN_ID
from fltop.options import MAX_WEIGHT, DecoderOptions
from fltop.pruning.sparse_frames import SCORE_FLOOR
from fltop.runtime.validation import WarnOnError
from fltop.search.backpointers import NO_ID
from fltop.search.ctc.lexicon_trie import WordScores, build_trie, enable_multiword_unknowns
from fltop.search.ctc.nbest import build_word_id_spellings
from fltop.search.ctc.open_vocabulary import LETTER, CharacterExpander
from fltop.vocabulary.lexicon import Lexicon, build_token_lexicon
from fltop.vocabulary.lm_vocabulary import SPACE_LETTER, LmWordMap, OpenVocabulary, check_lm_overlap
from fltop.vocabulary.segmentation import Spellings, encode_code_points
from fltop.vocabulary.tokens import Tokens, encode_escaped_bytes

WEIGHT_NAMES = ("lm_weight", "word_score", "unk_score")  # The options that the trie depends on.

# In an open vocabulary, an unknown word's log10 score is that of <unk>, plus UNKNOWN_WORD_LOG10,
# plus UNKNOWN_LETTER_LOG10 for each letter after its longest prefix in the trie.
UNKNOWN_WORD_LOG10, UNKNOWN_LETTER_LOG10 = -1.0, -1.2

# The maximum cost, in nats, for an unknown word to continue across a space. It is just below the
# log odds of a space with probability 0.9, which is therefore kept.
_MAX_SPACE_COST = 2.0
_ZERO_PROBABILITY_LOG10 = -99.0  # As ARPA files write it. An LM without <unk> scores that -100.


class CompatibilityOptions(NamedTuple):
    """The ways in which a toolkit's search differs from that of `Decoder`."""

    pads_with_separator: bool = False  # Every path starts and ends with the separator.
    log_blank_skip_threshold: float = np.inf  # A frame whose blank reaches this counts as blank.
    outputs_tokens: bool = False  # Without words, transcripts differ by tokens and not by text.
    torchaudio_compatible: bool = False  # Input that torchaudio accepts is used as it is.


@dataclass
class SearchModel:
    """At most one of `lexicon` and `open_vocabulary` is set. With neither, each token is a word.

    Attributes:
        words: the text of each word id in a path. The last is `unk_word`.
        scores: the LM id, the bonus and the look-ahead of each word in `trie`.
        expander: maps tokens to the letters of `trie` in an open vocabulary, and is otherwise None.
        has_words: whether there is a lexicon or an open vocabulary.
        lexicon_size: the number of words that can be output, or inf if any word can.
        max_bonus: the maximum sum of word bonuses that one token can add.
    """

    tokens: Tokens
    lexicon: Lexicon | None
    open_vocabulary: OpenVocabulary | None
    lm: LanguageModel | None
    options: DecoderOptions
    compatibility: CompatibilityOptions
    lm_word_map: LmWordMap

    def __post_init__(self) -> None:
        vocabulary, unk_word = self.open_vocabulary, self.options["unk_word"]
        lexicon = self.lexicon or build_token_lexicon(self.tokens)
        self.words = np.array([*lexicon.words, unk_word], object)
        self.has_words = bool(self.lexicon or vocabulary)
        self.outputs_tokens = self.compatibility.outputs_tokens and not self.has_words
        is_closed = self.lexicon and self._unk_score == -np.inf
        self.lexicon_size = len(lexicon.words) if is_closed else np.inf
        trie_lexicon = vocabulary.lexicon if vocabulary else lexicon
        trie_labels = vocabulary.alphabet if vocabulary else self.tokens
        self.scores = self._compute_word_scores([*trie_lexicon.words, unk_word])
        self.trie = build_trie(trie_lexicon, trie_labels, self.scores, self.has_words)
        self.max_bonus = max(float(self.scores.bonuses.max()), 0)
        self.expander = None
        if vocabulary:
            alphabet = self._build_alphabet(vocabulary.is_unspaced)
            self.expander = CharacterExpander(
                vocabulary.token_letters, alphabet, self.tokens.marks_ideographs
            )
            self._unknown_letter_scores: list[float] = alphabet["unknown_score"].tolist()
            starts, letters = vocabulary.token_letters
            may_end_word = (letters == SPACE_LETTER) | alphabet["is_unspaced"].any()
            self.max_bonus *= int(np.add.reduceat(may_end_word, starts[:-1], dtype=int).max())
            enable_multiword_unknowns(self.trie)

    @cached_property
    def spellings(self) -> Spellings:
        """The symbols of each word id, by which the entries of an n-best list must differ."""
        if self.lexicon or self.outputs_tokens:
            return build_word_id_spellings(None if self.lexicon else self.tokens.separator)
        # In bytes, since a character can be one token or several byte tokens.
        return encode_code_points(
            [encode_escaped_bytes(text).decode("latin-1") for text in self.tokens.texts]
        )

    def find_word(self, word: str) -> tuple[int, float]:
        """Return `word`'s id in the open vocabulary, and the score of its out-of-trie letters."""
        assert self.open_vocabulary is not None
        word_id, suffix_length = self.open_vocabulary.find_word(word)
        letter_ids, scores = self.open_vocabulary.alphabet.ids, self._unknown_letter_scores
        suffix = word[len(word) - suffix_length :]
        return word_id, sum([scores[letter_ids.get(letter, -1)] for letter in suffix])

    def compute_unknown_penalty(self, word: str) -> float:
        """Return the score of `word` minus that of a known word with the LM score of <unk>."""
        if not (vocabulary := self.open_vocabulary):
            return 0.0
        word_penalty = self._unk_score - self.options["word_score"]
        return sum(
            word_penalty + letter_penalty
            for word_id, letter_penalty in map(self.find_word, vocabulary.split_words(word))
            if word_id == len(vocabulary.texts)
        )

    def score_added_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the LM word ids and the bonuses of `words`, which hotwords add to the lexicon."""
        lm_words = np.full(len(words), self.scores.lm_words[-1], int)
        if isinstance(self.lm, CallbackModel):
            if self.scores.lm_words[-1] < 0:
                raise ValueError(f"the LM's vocabulary lacks {words[0]!r} and {self.words[-1]!r}")
        elif self.lm is not None:
            lm_words = self.lm.get_word_ids(self.lm_word_map(words))
        is_unknown = lm_words == UNKNOWN_ID
        return lm_words, self.options["word_score"] + self._unknown_offset * is_unknown

    @property
    def _unk_score(self) -> float:
        options, unk_score = self.options, self.options["unk_score"]
        if not self.open_vocabulary:  # A very low score, such as -FLT_MAX, means -inf.
            return -np.inf if unk_score is None or unk_score < -MAX_WEIGHT else unk_score
        if unk_score is None:
            return options["word_score"] + options["lm_weight"] * UNKNOWN_WORD_LOG10
        if unk_score < -MAX_WEIGHT:
            raise ValueError(
                f"without a lexicon unk_score must be finite and at least {-MAX_WEIGHT:g}, "
                f"not {unk_score!r}; to exclude unknown words, pass a lexicon"
            )
        return unk_score

    def _build_alphabet(self, is_unspaced: np.ndarray) -> np.ndarray:
        """Return a LETTER for each letter of the open vocabulary."""
        alphabet = np.empty(len(is_unspaced), LETTER)
        alphabet["is_unspaced"], scores = is_unspaced, alphabet["unknown_score"]
        # Characters of unspaced scripts get a uniform probability. With UNKNOWN_LETTER_LOG10, a
        # string of unknown characters would score higher than the known words that it spells.
        uniform_log10 = -np.log10(max(is_unspaced.sum(), 10))
        log10_scores = np.where(is_unspaced, uniform_log10, UNKNOWN_LETTER_LOG10)
        scores[:] = max(self.options["lm_weight"], 0) * log10_scores
        scores[SPACE_LETTER] = max(2 * scores[SPACE_LETTER], -_MAX_SPACE_COST)
        return alphabet

    def _compute_word_scores(self, words: list[str]) -> WordScores:
        """Score the trie's `words`, of which the last is the unknown word."""
        lm_weight, word_score = self.options["lm_weight"], self.options["word_score"]
        bonuses, lookaheads = np.zeros(len(words)), np.zeros(len(words))
        if self.has_words:
            bonuses[:-1], bonuses[-1] = word_score, self._unk_score
        else:
            bonuses[[self.tokens.blank, -1]] = -np.inf
        is_allowed = bonuses > -np.inf
        lm_words = self._find_lm_words(words, is_allowed)
        self._unknown_offset = 0.0
        if self.lm is not None and self.has_words:
            unigrams = self.lm.score_unigrams(lm_words[is_allowed])
            if not (unigrams < -SCORE_FLOOR).all():
                raise ValueError("the language model gave NaN or +inf as a word's score")
            lookaheads[is_allowed] = lm_weight * np.maximum(unigrams, SCORE_FLOOR)
            self._unknown_offset = lm_weight * _compute_unknown_offset(self.lm, unigrams)
        if self.open_vocabulary or not self.compatibility.torchaudio_compatible:
            bonuses[lm_words == UNKNOWN_ID] += self._unknown_offset
        lookaheads[is_allowed] += (bonuses[is_allowed] - word_score) * self.has_words
        return WordScores(lm_words, bonuses, lookaheads)

    def _find_lm_words(self, words: list[str], is_allowed: np.ndarray) -> np.ndarray:
        """Return the LM's id for each of `words`, and check that the LM matches them."""
        if self.lm is None:
            return np.full(len(words), NO_ID)
        lm_words = self.lm.get_word_ids(self.lm_word_map(words))
        if not (isinstance(self.lm, CallbackModel) or self.open_vocabulary):
            is_known, has_unit = lm_words != UNKNOWN_ID, bool(self.options["lm_unit"])
            with WarnOnError(self.compatibility.torchaudio_compatible):
                check_lm_overlap(self.tokens, self.lexicon, is_known, self.lm.vocab_size, has_unit)
        if len(missing := np.flatnonzero(is_allowed & (lm_words < 0))):
            raise ValueError(f"the LM's vocabulary lacks {words[missing[0]]!r} and {words[-1]!r}")
        return lm_words


def _compute_unknown_offset(lm: LanguageModel, unigrams: np.ndarray) -> float:
    """If <unk> has probability 0, return the log10 offset that equates it with the rarest word.

    Otherwise no word outside the LM, such as a name, could be output.
    """
    if isinstance(lm, CallbackModel):
        return 0.0
    unknown_score = max(float(lm.score_unigrams(np.array([UNKNOWN_ID]))[0]), SCORE_FLOOR)
    min_score = float(unigrams[unigrams > _ZERO_PROBABILITY_LOG10].min(initial=0))
    return min_score - unknown_score if unknown_score <= _ZERO_PROBABILITY_LOG10 else 0.0
