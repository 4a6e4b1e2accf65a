"""torchaudio's `CUCTCDecoder`: the GPU prunes, and FLToP's search runs on the host."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fltop.decoder.engine import BestPaths
from fltop.decoder.model import CompatibilityOptions, CtcEngine, build_engine
from fltop.lm import LmSource
from fltop.options import (
    MAX_BEAM_SIZE,
    OPTIONS,
    PRUNING_NAMES,
    PruningRule,
    expand_signature,
    select_keys,
)
from fltop.runtime.patching import count_frames
from fltop.runtime.validation import check_count, check_number
from fltop.torchaudio.inputs import drop_extra_columns
from fltop.vocabulary.lexicon_formats import LexiconSource
from fltop.vocabulary.token_formats import TokenSource, read_tokens
from fltop.vocabulary.tokens import find_blank

try:
    from torchaudio.models.decoder import CUCTCDecoder, CUCTCHypothesis
except (ImportError, OSError, RuntimeError):  # torchaudio has them only in its CUDA builds.

    class CUCTCDecoder:  # type: ignore[no-redef]
        """The type of what `cuda_ctc_decoder` returns. Example: `decoder(batch, lengths)`."""

    class CUCTCHypothesis(NamedTuple):  # type: ignore[no-redef]
        """One result of a `CUCTCDecoder`. Example: `decoder(batch, lengths)[0][0].tokens`."""

        tokens: torch.Tensor
        words: list[str]
        score: float


_TRANSLATED_OPTIONS = ("beam_size", "log_add", "nbest", "blank")  # From torchaudio's arguments.


class Score(float):
    """torchaudio documents a float, but returns a tensor. Both usages work."""

    __slots__ = ()
    item = float.__float__


class FLToPCUCTCDecoder(CUCTCDecoder):
    """The decoder that `cuda_ctc_decoder` returns."""

    def __init__(self, engine: CtcEngine, beam_size: int, threads: int | None) -> None:
        # The base constructor needs a GPU, for a kernel that is not used here.
        model = engine.model
        self.vocab_list, self.blank_id = model.tokens.names, model.tokens.blank
        self.beam_size, self.nbest = beam_size, engine.options["nbest"]
        self.blank_skip_threshold = model.compatibility.log_blank_skip_threshold
        self.space_id = 0  # Always 0 in torchaudio too.
        self.threads = threads
        self._engine = engine

    def __del__(self) -> None:
        """The base class frees that kernel's memory."""

    def __call__(
        self, log_prob: torch.Tensor, encoder_out_lens: torch.Tensor | None = None
    ) -> list[list[CUCTCHypothesis]]:
        """Decode (B, T, V) log-probabilities on the current stream, or on the CPU."""
        batch = drop_extra_columns(log_prob, self._engine)
        return self._engine.decode_batch(batch, encoder_out_lens, self.threads, self._build_results)

    def _build_results(self, paths: BestPaths) -> list[list[CUCTCHypothesis]]:
        count_frames("fltop.torchaudio", paths.sparse.lengths)
        paths, model, results = paths.expand_nbest(), self._engine.model, self._engine.results
        tokens = paths.tokens.astype(np.int32)
        if model.has_words:
            texts, join = results.get_word_texts(paths.words), results.split_words
        else:
            texts, join = model.words[paths.words].tolist(), lambda texts: texts
        return [
            [
                CUCTCHypothesis(torch.from_numpy(tokens[span]), join(texts[words]), Score(score))
                for score, span, words in nbest_paths
            ]
            for nbest_paths in paths.utterances
        ]


def cuda_ctc_decoder(
    tokens: TokenSource,
    nbest: int = 1,
    beam_size: int = 10,
    blank_skip_threshold: float = 0.95,
    *,
    blank_id: int | None = None,
    lm: LmSource | None = None,
    lexicon: LexiconSource | None = None,
    threads: int | None = None,
    **options: Any,
) -> CUCTCDecoder:
    """Build a `CUCTCDecoder` as torchaudio's function of this name does, with FLToP pruning.

    It is a prefix search, in which a score sums over a transcript's alignments.

    Args:
        tokens: the model's tokens, as a file or a list.
        nbest: the number of results for each utterance.
        beam_size: the maximum number of prefixes in a frame.
        blank_skip_threshold: a frame in which blank is this likely counts as a certain blank.
        blank_id: the default is 0, or the last token if that is named like a blank.
        lm, lexicon: as for `fltop.Decoder`. With a lexicon or a word LM, `words` holds words.
        threads: the number of search threads for a batch. The default is one for each core.
        **options

    Example:
        decoder = cuda_ctc_decoder("tokens.txt", beam_size=10)
        token_ids = decoder(batch, lengths)[0][0].tokens.tolist()
    """
    check_number("blank_skip_threshold", blank_skip_threshold, math.ulp(0), 1)
    check_count("beam_size", beam_size, MAX_BEAM_SIZE // 2)
    names = [row[0] for row in read_tokens(tokens, torchaudio_compatible=True)]
    blank = _get_default_blank(names) if blank_id is None else blank_id
    if lm is None and lexicon is None and options.get("hotwords") is None:
        options["separator"] = blank  # There are no words, so no separator is required.
        if nbest == 1 and options.get("beam_threshold") is None:
            # Nothing can reorder the prefixes, so the tokens' threshold applies to them too.
            rule = PruningRule(**select_keys(options, PRUNING_NAMES))
            options["beam_threshold"] = -rule.log_threshold
    # `beam_size` counts prefixes, and each may end in blank or not.
    translated = {"beam_size": 2 * beam_size, "log_add": True, "nbest": nbest, "blank": blank}
    compatibility = CompatibilityOptions(
        log_blank_skip_threshold=float(np.float32(math.log(blank_skip_threshold))),
        outputs_tokens=True,
        torchaudio_compatible=lm is None and lexicon is None,  # torchaudio's decoder has neither.
    )
    engine = build_engine(names, lm, lexicon, translated | options, compatibility)
    return FLToPCUCTCDecoder(engine, beam_size, threads)


expand_signature(
    cuda_ctc_decoder, {name: OPTIONS[name] for name in OPTIONS if name not in _TRANSLATED_OPTIONS}
)


def _get_default_blank(names: list[str]) -> int:
    """0, as in torchaudio, unless the last token is plainly the blank, as in NeMo's models."""
    with contextlib.suppress(ValueError):
        if find_blank(names) == len(names) - 1 and len(names[-1]) > 1:
            return len(names) - 1
    return 0
