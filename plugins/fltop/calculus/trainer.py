"""All sentencepiece training, so that the measured and the saved models have the same options."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from fltop.calculus.alignment import RaggedArray
from fltop.calculus.corpus import MAX_ALPHABET_SIZE, Corpus

_RARE_CHARACTER_FREQUENCY = 2e-5  # The rarest English letter has a relative frequency of 5e-4.


@dataclass(frozen=True)
class TrainerOptions:
    """Training options of sentencepiece, under its names for them.

    The defaults, `ICEFALL`, are icefall's. `PAPER` has the papers' options.

    Args:
        character_coverage: the fraction of the text's characters that get a piece, from 0.98 to 1.
        user_defined_symbols: special pieces, which take the first free ids.
        unk_id: the id of the unknown piece.
        bos_id: the id of the piece that starts a sentence, or -1 for none.
        eos_id: the id of the piece that ends a sentence, or -1 for none.

    Example:
        recommend("data/train/text", options=TrainerOptions(character_coverage=0.9995))
    """

    character_coverage: float = 1.0
    user_defined_symbols: tuple[str, ...] = ("<blk>", "<sos/eos>")
    unk_id: int = 2
    bos_id: int = -1
    eos_id: int = -1

    def __post_init__(self) -> None:
        if not 0.98 <= self.character_coverage <= 1:
            raise ValueError(
                f"character coverage must be from 0.98 to 1, not {self.character_coverage}"
            )


ICEFALL = TrainerOptions()
PAPER = TrainerOptions(0.9995, (), unk_id=0, bos_id=1, eos_id=2)  # sentencepiece's defaults.


def train_model(
    corpus: Corpus, model_type: str, vocab_size: int, options: TrainerOptions
) -> SentencePieceProcessor:
    """Train a model of `vocab_size` pieces, or of as many as `corpus` supports."""
    # The "bpe" and "char" trainers begin by counting words, so word counts give the same model.
    lines: Iterable[str] = (f"{word}\t{count}" for word, count in corpus.word_counts.items())
    if model_type == "unigram":
        if corpus.sentences is None:
            raise ValueError("unigram training needs a Corpus made with keep_sentences=True")
        lines = corpus.sentences
    flags: dict = vars(options) | {"user_defined_symbols": list(options.user_defined_symbols)}
    proto = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            input_format="text" if model_type == "unigram" else "tsv",
            model_type=model_type,
            vocab_size=vocab_size,
            model_writer=proto,
            hard_vocab_limit=False,
            max_sentence_length=1 << 30,  # By default, lines over 4 kB are silently skipped.
            minloglevel=2,
            **flags,
        )
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"sentencepiece cannot train {vocab_size} pieces: {error}") from None
    return SentencePieceProcessor(model_proto=proto.getvalue())


def list_pieces(model: SentencePieceProcessor) -> list[str]:
    return list(model.id_to_piece(list(range(len(model)))))


def encode_words(model: SentencePieceProcessor, corpus: Corpus) -> RaggedArray:
    """Encode each distinct word of `corpus`. No piece spans a space, so this encodes all of it."""
    return RaggedArray.from_rows(model.encode(list(corpus.word_counts)))


class CharacterVocabulary:
    """The smallest vocabulary, where both sweeps start: the special symbols and the characters.

    `rare_pieces` are the characters that occur once, or almost never. They would be the rarest
    tokens at every size, so one line with a few accents could change the result twentyfold. Δ
    therefore excludes them, much as the papers' character coverage does.
    """

    def __init__(self, corpus: Corpus, options: TrainerOptions) -> None:
        num_special_symbols = len(options.user_defined_symbols) + 3
        self.model = train_model(corpus, "char", MAX_ALPHABET_SIZE + num_special_symbols, options)
        self.pieces = list_pieces(self.model)
        self.encoded_words = encode_words(self.model, corpus)
        counts = corpus.count_tokens(self.encoded_words, len(self.pieces))
        is_rare = (counts > 0) & (counts < max(_RARE_CHARACTER_FREQUENCY * counts.sum(), 2))
        self.rare_pieces = [self.pieces[i] for i in np.flatnonzero(is_rare).tolist()]

    def make_imbalance_mask(self, pieces: list[str]) -> np.ndarray:
        """Return a mask of the `pieces` that Δ includes."""
        return np.array([piece not in self.rare_pieces for piece in pieces])
