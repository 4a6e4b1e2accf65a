"""kaldi-decoder's `FasterDecoder` and `DecodableCtc`, on FLToP's graph search."""

from dataclasses import replace
from typing import Any, Unpack

import kaldi_decoder
import kaldifst
import numpy as np
from kaldi_decoder.lib import _kaldi_decoder as stock

from fltop.decoder.lattices import BLANK, GraphSearch, GraphSearchConfig, check_labels
from fltop.kaldi.graphs import index_fst, to_lattice
from fltop.options import PruningOptions, PruningRule
from fltop.pruning import Pruner
from fltop.pruning.emissions import Array
from fltop.pruning.sparse_frames import FRAME
from fltop.runtime.patching import Patch, count_frames
from fltop.runtime.validation import RAISE_ON_ERROR, check_count, check_number

# These classes are not replaced. They are exported so that one import can serve a whole script.
DecodableInterface, FasterDecoderOptions = stock.DecodableInterface, stock.FasterDecoderOptions
SimpleDecoder, LatticeSimpleDecoder = stock.SimpleDecoder, stock.LatticeSimpleDecoder
LatticeSimpleDecoderConfig = stock.LatticeSimpleDecoderConfig

_patch = Patch()


class DecodableCtc(stock.DecodableCtc):
    """kaldi-decoder's class, extended so that `FasterDecoder` can read all scores at once.

    Args:
        feats: (T, V) log-probabilities, with blank in column 0.
        offset: the number of frames that precede `feats`.
        log_probs: the name of `feats` in kaldi-decoder after 0.3.2.

    Example:
        decoder.decode(DecodableCtc(nnet_output.cpu()))
    """

    def __init__(
        self, feats: Array | None = None, offset: int = 0, *, log_probs: Array | None = None
    ) -> None:
        if (feats is None) == (log_probs is None):
            raise TypeError("DecodableCtc takes exactly one of feats and log_probs")
        self.emissions = np.asarray(log_probs if feats is None else feats, np.float32).copy()
        self.offset = offset
        super().__init__(self.emissions, offset)


class FasterDecoder:
    """A search for the best path through an OpenFst graph, with the methods of kaldi-decoder's.

    Args:
        fst: a graph of kaldifst, whose input labels are token ids plus one.
        config: a `FasterDecoderOptions`. Only `beam` and `max_active` are used.
        **pruning: `top_n`, `relative_threshold` and `strict_pruning`, as for `fltop.Decoder`.

    Example:
        decoder = FasterDecoder(HLG, FasterDecoderOptions(max_active=3000))
        decoder.decode(DecodableCtc(nnet_output))
        ok, best_path = decoder.get_best_path()
    """

    default_rule = PruningRule()

    def __init__(self, fst: Any, config: Any, **pruning: Unpack[PruningOptions]) -> None:
        self._fst, self._cached_fst = fst, index_fst(fst)
        self._rule = replace(self.default_rule, **pruning)
        self._search: GraphSearch | None = None
        self._pruners: dict[int, Pruner] = {}  # By vocab_size, which each decodable may change.
        self._frames = bytearray()  # The FRAME records of the utterance.
        self._frame_count = -1
        self.set_options(config)

    def set_options(self, config: Any) -> None:
        """Use the `FasterDecoderOptions` `config` from the next utterance on."""
        check_number("beam", config.beam, 0, np.inf)
        check_count("max_active", config.max_active)
        self._config = GraphSearchConfig(
            self._cached_fst.graph,
            self._rule,
            config.beam,
            config.max_active,
            min_active_states=config.min_active,
        )

    def decode(self, decodable: Any) -> None:
        """Decode all frames of `decodable` as a new utterance."""
        self.init_decoding()
        self.advance_decoding(decodable)

    def init_decoding(self) -> None:
        if (cached_fst := index_fst(self._fst)) is not self._cached_fst:
            self._cached_fst = cached_fst
            self._config = self._config._replace(graph=cached_fst.graph)
        self._search = GraphSearch(self._config)
        self._frames, self._frame_count = bytearray(), 0

    def advance_decoding(self, decodable: Any, max_num_frames: int = -1) -> None:
        """Decode the ready frames of `decodable`: at most `max_num_frames`, if that is >= 0."""
        if self._search is None:
            raise ValueError("call init_decoding() before advance_decoding()")
        start, stop = self._frame_count, decodable.num_frames_ready()
        stop = stop if max_num_frames < 0 else min(stop, start + max_num_frames)
        emissions = _read_frames(decodable, start, stop)
        check_labels(self._config.graph.max_label, emissions.shape[1])
        if (vocab_size := emissions.shape[1]) not in self._pruners:
            self._pruners[vocab_size] = Pruner(self._rule, BLANK, vocab_size, RAISE_ON_ERROR)
        sparse = self._pruners[vocab_size].prune(emissions)
        self._search.advance_decoding(sparse)
        self._frames += sparse.frames.tobytes()  # The pruner reuses its buffers.
        self._frame_count = stop
        count_frames("fltop.kaldi", [stop - start])

    def num_frames_decoded(self) -> int:
        """Return the number of decoded frames of this utterance, or -1 before `init_decoding`."""
        return self._frame_count

    def reached_final(self) -> bool:
        """Return whether some path is in a final state."""
        return self._search is not None and self._search.reached_final

    def get_best_path(self, use_final_probs: bool = True) -> tuple[bool, Any]:
        """Return `(has_path, best_path)`. The path is partial unless `reached_final()`."""
        if self._search is None or self._search.frames_decoded < self._frame_count:
            return False, kaldifst.Lattice()
        frames = np.frombuffer(self._frames.copy(), FRAME)
        return True, to_lattice(self._search.get_lattice(frames), self._cached_fst, use_final_probs)


def install(**pruning: Unpack[PruningOptions]) -> Patch:
    """Replace kaldi_decoder's `FasterDecoder` and `DecodableCtc`, before a script imports them.

    `uninstall()`, or the end of a `with install(...):` block, undoes it.

    Args:
        **pruning: `top_n`, `relative_threshold` and `strict_pruning`.

    Example:
        fltop.kaldi.install(top_n=4)
        from kaldi_decoder import DecodableCtc, FasterDecoder
    """

    class PatchedFasterDecoder(FasterDecoder):
        default_rule = PruningRule(**pruning)

    _patch.replace(kaldi_decoder, "FasterDecoder", PatchedFasterDecoder)
    _patch.replace(kaldi_decoder, "DecodableCtc", DecodableCtc)
    return _patch


def uninstall() -> None:
    """Restore kaldi_decoder's classes.

    Example:
        fltop.kaldi.uninstall()
    """
    _patch.undo()


def _read_frames(decodable: Any, start: int, stop: int) -> np.ndarray:
    offset = decodable.offset if isinstance(decodable, DecodableCtc) else 0
    if not offset <= start <= stop:
        raise ValueError(
            f"the next frame is {start}, but the decodable has frames [{offset}, {stop})"
        )
    if isinstance(decodable, DecodableCtc):
        return decodable.emissions[start - offset : stop - offset]
    labels = range(1, decodable.num_indices() + 1)
    scores = [
        decodable.log_likelihood(frame, label) for frame in range(start, stop) for label in labels
    ]
    return np.array(scores, np.float32).reshape(-1, len(labels))
