import io
import itertools
import random
from collections import Counter

import pytest
import sentencepiece

ICEFALL_FLAGS = {
    "character_coverage": 1.0,
    "user_defined_symbols": ["<blk>", "<sos/eos>"],
    "unk_id": 2,
    "bos_id": -1,
    "eos_id": -1,
}


class Reference:
    """The reference implementation of each measurement: sentencepiece, on whole sentences."""

    @staticmethod
    def train_model(texts, model_type, size, flags=ICEFALL_FLAGS):
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=proto,
            model_type=model_type,
            vocab_size=size,
            minloglevel=2,
            **flags,
        )
        return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())

    @staticmethod
    def compute_delta_and_theta(model, texts, rare_pieces=()):
        counts = Counter(itertools.chain(*model.encode(texts)))
        ranked = sorted(
            n for token, n in counts.items() if model.id_to_piece(token) not in rare_pieces
        )
        return sum(ranked[-5:]) / sum(ranked[:5]), counts.total()

    @staticmethod
    def compute_unalignable_fraction(model, utterances, frame_rate):
        num_unalignable = 0
        for text, duration in utterances:
            tokens = model.encode(text)
            repeats = sum(a == b for a, b in itertools.pairwise(tokens))
            num_unalignable += len(tokens) + repeats > round(duration * 1000) * frame_rate // 1000
        return num_unalignable / len(utterances)


@pytest.fixture(scope="session")
def reference():
    return Reference


@pytest.fixture(scope="session")
def texts():
    """Distinct sentences of a synthetic language, with Zipf's word frequencies. Needs no data."""
    rng = random.Random(0)
    syllables = [c + v for c in ["", *"BDKLLMNRSSTT"] for v in ["A", "E", "EE", "I", "O", "U"]]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(1200)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return sorted({" ".join(rng.choices(words, weights, k=rng.randint(3, 25))) for _ in range(600)})


@pytest.fixture(scope="session")
def timed_utterances(texts):
    """`texts`, with durations of 12 to 18 characters per second."""
    from fltop.calculus import Utterance

    rng = random.Random(1)
    return [Utterance(text, round(len(text) / rng.uniform(12, 18), 2)) for text in texts]


@pytest.fixture(scope="session")
def train_clean_100(data):
    return data / "text" / "train-clean-100.txt"


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
