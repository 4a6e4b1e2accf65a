"""The decoding methods, each with its toolkit's stock decoder and with fltop's.

Each method imports its toolkit lazily, since k2 often runs in a separate environment.
"""

import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fltop import GraphDecoder
from fltop.files.graphs import read_word_table
from fltop.options import LM_WEIGHT, select_keys
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.tokens import Tokens
from strict_arpa import write_strict_arpa

# Maps padded (B, T, V) float32 emissions and (B,) int32 lengths to transcripts.
Transcribe = Callable[[Tensor, Tensor], list[str]]

# icefall's defaults.
SEARCH_BEAM, OUTPUT_BEAM, MIN_ACTIVE_STATES, MAX_ACTIVE_STATES = 20, 8, 30, 10_000
KALDI_BEAM, KALDI_MAX_ACTIVE = 16, 3000

# torchaudio's CUCTCDecoder overruns its shared memory on an H100 at beam sizes above 6. The fltop
# variant uses the same size, so that the two rows are comparable.
CUCTC_BEAM_SIZE = 6


@dataclass
class DecodingConfig:
    lang_dir: Path
    lm: Path | None
    device: torch.device
    with_fltop: bool
    pruning: dict[str, Any]  # top_n and relative_threshold, if they are set.
    search: dict[str, Any]  # beam_size, beam_threshold, lm_weight and word_score, if they are set.
    tokens: Tokens = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = load_tokens(self.lang_dir / "tokens.txt")
        self._token_texts = self.tokens.texts  # The property copies, so read it before timing.

    def join_tokens(self, token_ids: list[int]) -> str:
        return " ".join("".join(map(self._token_texts.__getitem__, token_ids)).split())

    def import_torchaudio_decoders(self) -> Any:
        """This import is all that differs between the stock decoders and fltop's."""
        name = "fltop.torchaudio" if self.with_fltop else "torchaudio.models.decoder"
        return importlib.import_module(name)


def decode_greedy(emissions: np.ndarray) -> list[int]:
    """Return the token ids of the best path through (T, V) `emissions`, whose blank is id 0."""
    best = emissions.argmax(1)
    return best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist()


def build_greedy_method(config: DecodingConfig) -> Transcribe:
    return lambda batch, lengths: [
        config.join_tokens(decode_greedy(emissions[:length]))
        for emissions, length in zip(batch.numpy(), lengths.tolist(), strict=True)
    ]


def build_torchaudio_method(config: DecodingConfig) -> Transcribe:
    """CTCDecoder, with the lexicon and the LM."""
    names, separator = config.tokens.names, config.tokens.separator
    pruning = {"threads": 1, **config.pruning}
    pruning["beam_size_token"] = pruning.pop("top_n", None)
    build_decoder = partial(
        config.import_torchaudio_decoders().ctc_decoder,
        lexicon=str(config.lang_dir / "lexicon.txt"),
        tokens=names,
        blank_token=names[0],
        sil_token=names[separator or 0],
        # A settings file without lm_weight means fltop's default, not torchaudio's.
        **{"lm_weight": LM_WEIGHT, **config.search},
        **(pruning if config.with_fltop else {}),
    )
    try:
        decoder = build_decoder(lm=str(config.lm))
    except RuntimeError:  # KenLM rejected a file that fltop accepted in an earlier stage.
        with tempfile.TemporaryDirectory() as directory:
            write_strict_arpa(Path(str(config.lm)), Path(directory, "lm.arpa"))
            decoder = build_decoder(lm=f"{directory}/lm.arpa")
    return lambda batch, lengths: [
        " ".join(best[0].words) if best else "" for best in decoder(batch, lengths)
    ]


def build_cuctc_method(config: DecodingConfig) -> Transcribe:
    """CUCTCDecoder, which has no LM."""
    if not config.with_fltop and config.device.type != "cuda":
        raise ValueError("torchaudio's CUCTCDecoder needs a GPU; fltop's also runs on a CPU")
    decoder = config.import_torchaudio_decoders().cuda_ctc_decoder(
        config.tokens.names,
        beam_size=CUCTC_BEAM_SIZE,
        **({"threads": 1, **config.pruning} if config.with_fltop else {}),
    )
    return lambda batch, lengths: [
        config.join_tokens(best[0].tokens.tolist()) for best in decoder(batch, lengths)
    ]


def build_kaldi_hlg_method(config: DecodingConfig) -> Transcribe:
    """An HLG in OpenFst's format: `GraphDecoder`, or Kaldi's `FasterDecoder`."""
    path = config.lang_dir / "HLG.fst"
    search: dict[str, Any] = {"beam_threshold": KALDI_BEAM, "beam_size": KALDI_MAX_ACTIVE}
    search |= {"lm_weight": 1.0} | select_keys(config.search, [*search, "lm_weight"])
    if config.with_fltop:
        decoder = GraphDecoder(path, **search, **config.pruning)
        return lambda batch, lengths: [
            best.text for (best,) in decoder.decode_batch(batch, lengths, threads=1)
        ]

    import kaldifst
    from kaldi_decoder import DecodableCtc, FasterDecoder, FasterDecoderOptions

    graph = kaldifst.StdVectorFst.read(str(path))
    words = read_word_table(config.lang_dir / "words.txt")
    scale = 1 / max(search["lm_weight"], 1e-3)  # Kaldi scales the emissions, and not the graph.
    options = FasterDecoderOptions(scale * search["beam_threshold"], int(search["beam_size"]))

    def transcribe_utterance(emissions: np.ndarray) -> str:
        stock_decoder = FasterDecoder(graph, options)
        stock_decoder.decode(DecodableCtc(scale * emissions))
        labels = kaldifst.get_linear_symbol_sequence(stock_decoder.get_best_path()[1])[2]
        return " ".join(map(words.__getitem__, labels))

    return lambda batch, lengths: [
        transcribe_utterance(emissions[:length])
        for emissions, length in zip(batch.numpy(), lengths.tolist(), strict=True)
    ]


def build_k2_ctc_method(config: DecodingConfig) -> Transcribe:
    """The CTC topology, which has no lexicon or LM."""
    import k2

    graph = k2.ctc_topo(len(config.tokens.names) - 1, device=config.device)
    return _build_k2_method(config, k2.arc_sort(graph), config.join_tokens)


def build_k2_hlg_method(config: DecodingConfig) -> Transcribe:
    from fltop.k2 import load_graph

    graph = load_graph(config.lang_dir / "HLG.pt", config.device)
    graph.scores = graph.scores * config.search.get("lm_weight", 1.0)
    words = read_word_table(config.lang_dir / "words.txt")
    return _build_k2_method(config, graph, lambda labels: " ".join(map(words.__getitem__, labels)))


def _build_k2_method(
    config: DecodingConfig, graph: Any, join_labels: Callable[[list[int]], str]
) -> Transcribe:
    import k2
    from fltop.k2 import best_path, freeze_graph

    beam = config.search.get("beam_threshold", SEARCH_BEAM)
    max_states = config.search.get("beam_size", MAX_ACTIVE_STATES)
    graphs = freeze_graph(k2.create_fsa_vec([graph]))

    def transcribe_batch(batch: Tensor, lengths: Tensor) -> list[str]:
        indices = torch.arange(len(lengths), dtype=torch.int32)
        segments = torch.stack([indices, torch.zeros_like(indices), lengths.cpu()], dim=1)
        if config.with_fltop:
            options = {"max_active_states": max_states, "threads": 1, **config.pruning}
            paths = best_path(batch, graph, segments, beam, **options)
        else:
            dense = k2.DenseFsaVec(batch, segments)
            min_states = min(MIN_ACTIVE_STATES, max_states - 1)
            lattice = k2.intersect_dense_pruned(
                graphs, dense, beam, OUTPUT_BEAM, min_states, max_states
            )
            paths = k2.shortest_path(lattice, use_double_scores=True)
        shape, labels = paths.arcs.shape().remove_axis(1), paths.aux_labels
        if isinstance(labels, Tensor):
            labels_by_path = k2.RaggedTensor(shape, labels)
        else:
            labels_by_path = k2.RaggedTensor(
                shape.compose(labels.shape).remove_axis(1), labels.values
            )
        return [join_labels(labels) for labels in labels_by_path.remove_values_leq(0).tolist()]

    return transcribe_batch


METHODS = {
    "greedy": build_greedy_method,
    "torchaudio": build_torchaudio_method,
    "cuctc": build_cuctc_method,
    "kaldi-hlg": build_kaldi_hlg_method,
    "k2-ctc": build_k2_ctc_method,
    "k2-hlg": build_k2_hlg_method,
}
GPU_METHODS = ("cuctc", "k2-ctc", "k2-hlg")
