import numpy as np
import pytest

import fltop
from reference import BackoffLM


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text


@pytest.fixture
def write_unigram_lm(tmp_path):
    """Write an ARPA file for `scores`, a mapping from words to log10 probabilities."""

    def write_arpa(scores):
        lm = BackoffLM(np.random.default_rng(0), [], 1)
        scores = {"<unk>": -5, "</s>": -1} | scores
        lm.ngrams |= {(word,): (score, 0) for word, score in scores.items()}
        return lm.write(tmp_path / "lm.arpa")

    return write_arpa


@pytest.fixture
def decode_text():
    """Decode `frame_tokens` such as "c o/a t", where `o/a` has the probabilities 0.6 and 0.4."""

    def decode_frames(tokens, frame_tokens, *files, **options):
        decoder = fltop.Decoder(tokens, *files, **options)
        names, frames = (
            decoder.tokens,
            frame_tokens.split() if isinstance(frame_tokens, str) else frame_tokens,
        )
        probabilities = np.full((len(frames), len(names)), 1e-3 / len(names))
        for row, frame in zip(probabilities, frames, strict=True):
            candidates = [frame] if frame in names else frame.split("/")
            row[list(map(names.index, candidates))] = [0.6, 0.4][: len(candidates)]
        return decoder.decode(np.log(probabilities))[0].text

    return decode_frames
