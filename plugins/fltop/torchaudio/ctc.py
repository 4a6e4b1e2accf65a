"""torchaudio's `CTCDecoder`, on FLToP's search."""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fltop.decoder.engine import BestPaths
from fltop.decoder.model import CompatibilityOptions, CtcEngine, build_engine
from fltop.decoder.stream import Stream
from fltop.files.text import FilePath, read_text
from fltop.lm import LmSource
from fltop.lm.callback import StatefulLM
from fltop.options import OPTIONS, DecoderOptions, expand_signature, select_keys
from fltop.runtime.patching import count_frames
from fltop.torchaudio.classes import CTCDecoder, CTCHypothesis, Dictionary, flashlight_dictionary
from fltop.torchaudio.inputs import convert_lengths, convert_numeric_options, drop_extra_columns
from fltop.vocabulary.lexicon_formats import LexiconSource
from fltop.vocabulary.token_formats import TokenSource, read_tokens

# Timestep 0 is the initial silence token. NumPy adds an array faster than an int.
_FIRST_FRAME_TIMESTEP = np.array(1, np.int32)
_EXTRA_OPTION_NAMES = (
    "relative_threshold",
    "strict_pruning",
    "hotwords",
    "hotword_weight",
    "lm_unit",
    "lm_vocabulary",
)


def _build_dictionary(rows: Iterable[Sequence[str]]) -> Dictionary:
    """Map each name to the index of its row. The later names in a row are aliases of the first."""
    dictionary = Dictionary()
    for index, row in enumerate(rows):
        for name in row:
            if not dictionary.contains(name):
                dictionary.add_entry(name, index)
    return dictionary


class WordOrder:
    """The source of the word indices that a custom LM receives.

    They follow the lines of `lm_dict`, or else flashlight's hash table of the lexicon. Building
    that table is slow and rarely needed, so only the text is kept until then.
    """

    def __init__(self, lexicon: LexiconSource | None, lm_dict: FilePath | None) -> None:
        self._lm_dict_text = None if lm_dict is None else read_text(lm_dict)
        # A pipe can be read only once, and the order depends on how flashlight was built.
        is_file = isinstance(lexicon, str | os.PathLike) and Path(lexicon).is_file()
        self._lexicon_text = read_text(str(lexicon)) if is_file and flashlight_dictionary else None

    def build_word_dict(self) -> Dictionary | None:
        """Return None if there is neither an `lm_dict` nor flashlight and a lexicon file."""
        if self._lm_dict_text is not None:
            return _build_dictionary(_split_rows(self._lm_dict_text))
        if self._lexicon_text is None:
            return None
        with tempfile.TemporaryDirectory() as directory:  # flashlight's parser is strict.
            path = Path(directory, "lexicon.txt")
            path.write_text(
                "".join(f"{row[0]} -\n" for row in _split_rows(self._lexicon_text)), "utf-8"
            )
            return flashlight_dictionary.create_word_dict(
                flashlight_dictionary.load_words(str(path))
            )


def _split_rows(text: str) -> list[list[str]]:
    """Split each non-empty line of `text` at spaces and tabs only, as flashlight does."""
    lines = text.replace("\t", " ").split("\n")
    return [list(filter(None, line.split(" "))) for line in lines if line.strip(" ")]


class FLToPCTCDecoder(CTCDecoder):
    """The result of `ctc_decoder`. `__call__` is thread-safe; the streaming methods are not."""

    def __init__(
        self, engine: CtcEngine, lm: LmSource | None, threads: int | None, word_order: WordOrder
    ) -> None:
        # The base constructor only builds flashlight's decoder.
        self.nbest, self.blank = engine.options["nbest"], engine.model.tokens.blank
        self.lm, self.threads, self._engine, self._word_order = lm, threads, engine, word_order
        self._stream: Stream | None = None
        self._final_hypotheses: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FLToPCTCDecoder, (self._engine, self.lm, self.threads, self._word_order)

    @cached_property
    def tokens_dict(self) -> Dictionary:
        tokens = self._engine.model.tokens
        rows = [[name] for name in tokens.names]
        for alias, index in tokens.ids.items():
            rows[index].append(alias)
        return _build_dictionary(rows)

    @cached_property
    def word_dict(self) -> Dictionary:
        lm_vocabulary = self._engine.options["lm_vocabulary"]
        words = dict.fromkeys(lm_vocabulary or self._engine.model.words)
        return self._word_order.build_word_dict() or _build_dictionary([word] for word in words)

    def __call__(
        self, emissions: torch.Tensor, lengths: torch.Tensor | None = None
    ) -> list[list[CTCHypothesis]]:
        """Decode (B, T, V) emissions of any float type, on the CPU or a GPU."""
        emissions, lengths = drop_extra_columns(emissions, self._engine), convert_lengths(lengths)
        return self._engine.decode_batch(emissions, lengths, self.threads, self._build_hypotheses)

    def decode_begin(self) -> None:
        self._stream = Stream(self._engine, build=self._build_hypotheses)

    def decode_step(self, emissions: torch.Tensor) -> None:
        """Decode the next (T, V) frames. If they are rejected, the stream is unchanged."""
        self._get_stream().feed(drop_extra_columns(emissions, self._engine))
        count_frames("fltop.torchaudio", [len(emissions)])

    def decode_end(self) -> None:
        self._final_hypotheses, self._stream = self._get_stream().finish(), None

    def get_final_hypothesis(self) -> list[CTCHypothesis]:
        """Return the final results after `decode_end`, and the partial results before it."""
        return (
            self._final_hypotheses if self._stream is None else self._stream.get_partial_results()
        )

    def idxs_to_tokens(self, idxs: torch.Tensor) -> list[str]:
        return [self._engine.model.tokens.names[int(index)] for index in idxs]

    def _get_stream(self) -> Stream:
        if self._stream is None:
            raise RuntimeError("call decode_begin() first")
        return self._stream

    def _build_hypotheses(self, paths: BestPaths) -> list[list[CTCHypothesis]]:
        count_frames("fltop.torchaudio", (stop - start for start, stop in paths.sparse.spans))
        paths, results, to_tensor = paths.expand_nbest(), self._engine.results, torch.from_numpy
        word_texts = results.get_word_texts(paths.words) if self._engine.model.has_words else []
        tokens = paths.tokens.copy()
        timesteps = paths.token_frames + _FIRST_FRAME_TIMESTEP
        return [
            [
                CTCHypothesis(
                    to_tensor(tokens[token_slice]),
                    results.split_words(word_texts[word_slice]),
                    score,
                    to_tensor(timesteps[token_slice]),
                )
                for score, token_slice, word_slice in utterance
            ]
            for utterance in paths.utterances
        ]


def ctc_decoder(
    lexicon: LexiconSource | None,
    tokens: TokenSource,
    lm: LmSource | None = None,
    lm_dict: FilePath | None = None,
    nbest: int = 1,
    beam_size: int = 50,
    beam_size_token: int | None = None,
    beam_threshold: float = 50,
    lm_weight: float = 2,
    word_score: float = 0,
    unk_score: float = -math.inf,
    sil_score: float = 0,
    log_add: bool = False,
    blank_token: str = "-",
    sil_token: str = "|",
    unk_word: str = "<unk>",
    *,
    threads: int | None = None,
    **options: Any,
) -> CTCDecoder:
    """Build a `CTCDecoder` as torchaudio's function of this name does, with FLToP pruning.

    The arguments up to `unk_word` are torchaudio's, with its defaults. A word LM without a lexicon
    makes an open vocabulary, and then `words` is filled too.

    Args:
        beam_size_token: FLToP's N. None keeps all tokens.
        threads: the number of threads per batch. The default is one per core.
        **options

    Example:
        decoder = ctc_decoder("lexicon.txt", "tokens.txt", "lm.arpa", hotwords=["Kubernetes"])
        words = decoder(batch, lengths)[0][0].words
    """
    # The default `sil_token` may be absent: word pieces have none, and other models rename it.
    rows = read_tokens(tokens, torchaudio_compatible=True)
    lacks_silence = sil_token == "|" and not any("|" in names for names in rows)
    word_order = WordOrder(lexicon or None, lm_dict)
    # As in torchaudio, a custom LM without a lexicon receives token ids.
    lm_vocabulary = None
    if lexicon and isinstance(lm, StatefulLM) and (word_dict := word_order.build_word_dict()):
        lm_vocabulary = list(map(word_dict.get_entry, range(word_dict.index_size())))
    torchaudio_options = convert_numeric_options(
        top_n=beam_size_token or None,
        beam_size=beam_size,
        beam_threshold=beam_threshold,
        lm_weight=lm_weight,
        word_score=word_score,
        sil_score=sil_score,
        unk_score=None if unk_score == -math.inf else unk_score,
        log_add=log_add,
        nbest=nbest,
    ) | DecoderOptions(
        blank=blank_token,
        separator=None if lacks_silence else sil_token,
        unk_word=unk_word,
        lm_vocabulary=lm_vocabulary,
    )
    compatibility = CompatibilityOptions(
        pads_with_separator=True, outputs_tokens=True, torchaudio_compatible=True
    )
    engine = build_engine(
        tokens, lm, lexicon or None, {**torchaudio_options, **options}, compatibility
    )
    return FLToPCTCDecoder(engine, lm, threads, word_order)


expand_signature(ctc_decoder, select_keys(OPTIONS, _EXTRA_OPTION_NAMES))
