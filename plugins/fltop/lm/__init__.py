"""N-gram and user-defined language models. All scores are log10 probabilities, as in ARPA files."""

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import chain

from fltop.files.compressed import prefix_errors_with_path, read_blocks
from fltop.files.text import FilePath
from fltop.lm.arpa import read_arpa
from fltop.lm.callback import CallbackModel, StatefulLM
from fltop.lm.kenlm_binary import MAGIC, is_mappable_binary, map_binary, read_binary
from fltop.lm.ngram import NgramModel

LanguageModel = NgramModel | CallbackModel
LmSource = FilePath | StatefulLM | NgramModel


def load_lm(source: LmSource, vocabulary: Sequence[str] | None = None) -> LanguageModel:
    """Load `source` if it is a path, or wrap a `StatefulLM` whose ids index `vocabulary`."""
    if isinstance(source, NgramModel):
        return source
    if isinstance(source, str | os.PathLike):
        return load_ngrams(source)
    if not isinstance(source, StatefulLM):
        raise ValueError(
            "lm must be a path, or an object with start, score and finish like torchaudio's "
            f"CTCDecoderLM, not {type(source).__name__}"
        )
    return CallbackModel(source, vocabulary)


def load_ngrams(path: FilePath) -> NgramModel:
    """Load the ARPA file or KenLM binary at `path`, which may be compressed, or a pipe.

    Example:
        words = load_ngrams("lm.arpa.xz").list_words()
    """
    with prefix_errors_with_path(path):
        if is_mappable_binary(path):
            return map_binary(path)
        with closing(read_blocks(path)) as blocks:
            first_block = next(blocks, b"")
            read_model = read_binary if first_block.startswith(MAGIC) else read_arpa
            return read_model(chain([first_block], blocks))
