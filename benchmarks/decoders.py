"""Construction of the decoders to compare, and a benchmark case for each interface."""

import gzip
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fltop
from benchmarks.common import Corpus, get_model_files, join_pieces, read_token_names
from benchmarks.timing import BenchmarkCase

CHUNK_FRAMES = 10  # 200 ms at wav2vec2's frame rate.

# Open-vocabulary weights for each model, tuned on the dev sets.
PYCTCDECODE_WEIGHTS = {
    "wav2vec2": {"alpha": 0.6, "beta": 1.5, "unk_score_offset": -6},
    "parakeet": {"alpha": 0.1, "beta": 0.5, "unk_score_offset": -3},
}
FLTOP_WEIGHTS = {
    "wav2vec2": {"lm_weight": 1.4, "word_score": 1},
    "parakeet": {"lm_weight": 0.2, "word_score": 0},
}
# These give ctc-beam-decoder a lower WER on wav2vec2's test-other than the tuned weights do.
PYCTCDECODE_ALTERNATIVE_WEIGHTS = {"alpha": 0.4, "beta": 0.5, "unk_score_offset": -3}


def build_tuned_decoder(data: Path, model: str, use_lexicon: bool = False) -> fltop.Decoder:
    """Build a `Decoder` with `FLTOP_WEIGHTS`, and the beam that ctc-beam-decoder is run with."""
    options = FLTOP_WEIGHTS[model] | {"beam_size": 20, "beam_threshold": 10}
    return fltop.Decoder(**get_model_files(data, model, use_lexicon), **options)


def build_pyctcdecode_decoder(
    data: Path, model: str, package: str = "ctc_beam_decoder", **weights: float
) -> Any:
    """Build a decoder with the 4-gram from `package`, which has pyctcdecode's interface."""
    # These packages need "" for blank, labels in the LM's letter case, and an uncompressed LM.
    labels = [
        "" if name == "<pad>" else name if name.startswith("<") else name.upper()
        for name in read_token_names(data, model)
    ]
    with tempfile.NamedTemporaryFile(suffix=".arpa") as arpa:
        arpa.write(gzip.decompress((data / "lm/4gram.arpa.gz").read_bytes()))
        arpa.flush()
        return importlib.import_module(package).build_ctcdecoder(labels, arpa.name, **weights)


def split_into_chunks(emissions: Any) -> Iterator[Any]:
    starts = range(0, len(emissions), CHUNK_FRAMES)
    return (emissions[start : start + CHUNK_FRAMES] for start in starts)


def make_decoder_case(decoder: fltop.Decoder, corpus: Corpus, **options: Any) -> BenchmarkCase:
    """Call `decoder.decode(emissions, **options)` once per utterance."""
    return BenchmarkCase(
        lambda: [decoder.decode(emissions, **options) for emissions in corpus.emissions],
        _get_best_text,
    )


def make_batch_case(decoder: fltop.Decoder, corpus: Corpus) -> BenchmarkCase:
    """Decode `corpus` in one single-threaded call of `decoder.decode_batch`."""
    return BenchmarkCase(lambda: decoder.decode_batch(corpus.emissions, threads=1), _get_best_text)


def make_torchaudio_case(decoder: Any, corpus: Corpus, batched: bool = False) -> BenchmarkCase:
    """Call a `CTCDecoder` once per utterance, or once on a padded batch if `batched`."""

    def get_text(best: Any) -> str:
        return " ".join(best.words) or join_pieces(decoder.idxs_to_tokens(best.tokens))

    tensors = [torch.from_numpy(emissions) for emissions in corpus.emissions]
    if batched:
        padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
        lengths = torch.tensor([len(tensor) for tensor in tensors])
        return BenchmarkCase(lambda: [nbest[0] for nbest in decoder(padded, lengths)], get_text)
    batches = [tensor[None] for tensor in tensors]
    return BenchmarkCase(lambda: [decoder(batch)[0][0] for batch in batches], get_text)


def make_pyctcdecode_case(decoder: Any, corpus: Corpus, **options: Any) -> BenchmarkCase:
    """Call pyctcdecode's `decoder.decode(emissions, **options)` once per utterance."""
    return BenchmarkCase(
        lambda: [decoder.decode(emissions, **options) for emissions in corpus.emissions], str
    )


def make_decode_beams_case(decoder: Any, corpus: Corpus, **options: Any) -> BenchmarkCase:
    """Call pyctcdecode's `decoder.decode_beams(emissions, **options)` once per utterance."""
    return BenchmarkCase(
        lambda: [decoder.decode_beams(emissions, **options) for emissions in corpus.emissions],
        lambda beams: beams[0][0],
    )


def _get_best_text(hypotheses: list[fltop.Hypothesis]) -> str:
    return hypotheses[0].text
