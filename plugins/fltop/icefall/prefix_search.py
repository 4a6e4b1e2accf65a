"""The prefix searches of `icefall.decode`. In each, a score sums over a transcript's alignments."""

import importlib
import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Unpack

import numpy as np
import torch

from fltop.decoder.engine import BestPaths, Engine
from fltop.decoder.model import CompatibilityOptions, build_engine
from fltop.icefall.fusion import ContextScorer, FusedLm, LodrScorer, NeuralLmScorer
from fltop.icefall.hypotheses import Hypothesis, HypothesisList
from fltop.options import (
    MAX_BEAM_SIZE,
    PRUNING_NAMES,
    RELATIVE_THRESHOLD,
    PruningOptions,
    PruningRule,
    select_keys,
)
from fltop.pruning import SparseFrames
from fltop.pruning.emissions import validate_emissions
from fltop.runtime.patching import Patch, count_frames
from fltop.runtime.validation import check_count

# The scales that icefall tries. Its scripts name their result files after them.
ATTENTION_SCALES = (
    *(0.01, 0.05, 0.08, 0.1, 0.3, 0.5, 0.6, 0.7, 0.9, 1.0, 1.1, 1.2, 1.3, 1.5, 1.7, 1.9),
    *(2.0, 2.1, 2.2, 2.3, 2.5, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0),
)
_PLUGIN = "fltop.icefall"
_LM_BATCH_SIZE = 16  # Each utterance keeps its neural LM states until it ends.

_patch = Patch()


def ctc_prefix_beam_search(
    ctc_output: torch.Tensor,
    encoder_out_lens: torch.Tensor,
    beam: int = 4,
    blank_id: int = 0,
    process_pool: Any = None,
    return_nbest: bool | None = False,
    **pruning: Unpack[PruningOptions],
) -> list[list[int]] | list[HypothesisList]:
    """Return the token ids of each utterance's likeliest transcript, or else its `beam` best.

    Args:
        ctc_output: (B, T, V) log-probabilities, on the CPU or a GPU.
        encoder_out_lens: the number of frames in each utterance.
        beam: the maximum number of prefixes, and of tokens, per frame.
        blank_id: the column of blank.
        process_pool: ignored. The batch is decoded on threads.
        return_nbest: return a `HypothesisList` for each utterance.
        **pruning: `top_n` defaults to `beam`. With `return_nbest`, `relative_threshold` defaults
            to 0, because the lower ranks score far below the best.

    Example:
        texts = sp.decode(ctc_prefix_beam_search(ctc_output, encoder_out_lens))
    """
    rule = _make_rule(beam, 0 if return_nbest else RELATIVE_THRESHOLD, pruning)
    nbest = beam if return_nbest else 1
    engine = _get_cached_engine(_get_vocab_size(ctc_output), blank_id, beam, rule, nbest)
    build: Any = _build_hypothesis_lists if return_nbest else _build_token_ids
    return engine.decode_batch(ctc_output, encoder_out_lens, None, build)


def ctc_prefix_beam_search_shallow_fussion(
    ctc_output: torch.Tensor,
    encoder_out_lens: torch.Tensor,
    beam: int = 4,
    blank_id: int = 0,
    LODR_lm: Any = None,
    LODR_lm_scale: float | None = 0,
    NNLM: Any = None,
    context_graph: Any = None,
    **pruning: Unpack[PruningOptions],
) -> list[list[int]]:
    """Return the token ids of each utterance's best transcript, with these scores added.

    Args:
        ctc_output, encoder_out_lens, beam, blank_id: as for `ctc_prefix_beam_search`.
        LODR_lm: icefall's `NgramLm` of tokens.
        LODR_lm_scale: multiplies its scores. LODR makes it negative.
        NNLM: icefall's `LmScorer`, which includes its scale.
        context_graph: icefall's `ContextGraph`.
        **pruning: as for `ctc_prefix_beam_search`. The default `relative_threshold` is
            lowered by the highest bonus of a phrase in `context_graph`.

    Example:
        ids = ctc_prefix_beam_search_shallow_fussion(ctc_output, lengths, context_graph=graph)
    """
    vocab_size, threshold = _get_vocab_size(ctc_output), RELATIVE_THRESHOLD
    scorers: list[Any] = []
    if context_graph is not None:
        scorers.append(ContextScorer(context_graph))
        threshold *= math.exp(-scorers[0].compute_max_bonus())
    if LODR_lm is not None and LODR_lm_scale:
        scorers.append(LodrScorer(LODR_lm, LODR_lm_scale))
    if NNLM is not None:
        scorers.append(NeuralLmScorer(NNLM, ctc_output.device))
    rule = _make_rule(beam, threshold, pruning)
    if scorers:
        engine = _build_engine(vocab_size, blank_id, beam, rule, 1, FusedLm(scorers))
    else:
        engine = _get_cached_engine(vocab_size, blank_id, beam, rule, 1)
    if NNLM is None:
        return engine.decode_batch(ctc_output, encoder_out_lens, None, _build_token_ids)
    sparse = engine.prune_batch(ctc_output, encoder_out_lens)
    count_frames(_PLUGIN, sparse.lengths)  # The paths of a chunked search carry no frames.
    sub_batches = (
        sparse.slice_utterances(start, start + _LM_BATCH_SIZE)
        for start in range(0, len(ctc_output), _LM_BATCH_SIZE)
    )
    return [ids for sub_batch in sub_batches for ids in _decode_in_lockstep(engine, sub_batch)]


def ctc_prefix_beam_search_attention_decoder_rescoring(
    ctc_output: torch.Tensor,
    attention_decoder: Any,
    encoder_out: torch.Tensor,
    encoder_out_lens: torch.Tensor,
    beam: int = 8,
    blank_id: int = 0,
    attention_scale: float | None = None,
    process_pool: Any = None,
    **pruning: Unpack[PruningOptions],
) -> dict[str, list[list[int]]]:
    """Rescore each utterance's `beam` best transcripts with an attention decoder.

    The result maps names like "attention_scale_0.5" to each utterance's best token ids.

    Args:
        ctc_output, encoder_out_lens, beam, blank_id, process_pool: as for `ctc_prefix_beam_search`.
        attention_decoder: a model with icefall's method `nll`.
        encoder_out: the (B, T, D) output that it attends to.
        attention_scale: multiplies its scores. The default is each of icefall's 28 scales.
        **pruning: as for the n-best lists of `ctc_prefix_beam_search`.

    Example:
        by_scale = ctc_prefix_beam_search_attention_decoder_rescoring(
            ctc_output, model.attention_decoder, encoder_out, encoder_out_lens
        )
    """
    nbests: Any = ctc_prefix_beam_search(
        ctc_output, encoder_out_lens, beam, blank_id, return_nbest=True, **pruning
    )
    hypotheses, counts = [hyp for nbest in nbests for hyp in nbest], list(map(len, nbests))
    utterance_indices = torch.repeat_interleave(torch.tensor(counts))
    losses = attention_decoder.nll(
        encoder_out=encoder_out[utterance_indices.to(encoder_out.device)],
        encoder_out_lens=encoder_out_lens[utterance_indices.to(encoder_out_lens.device)],
        token_ids=[hyp.ys for hyp in hypotheses],
    )
    scales = ATTENTION_SCALES if attention_scale is None else (attention_scale,)
    ctc_scores = torch.cat([hyp.log_prob for hyp in hypotheses])
    totals = ctc_scores - torch.tensor(scales)[:, None] * losses.sum(dim=1).cpu()
    best_ranks = [scores.argmax(dim=1).tolist() for scores in totals.split(counts, dim=1)]
    transcripts = [[hyp.ys for hyp in nbest] for nbest in nbests]
    return {
        f"attention_scale_{scale}": [
            nbest[ranks[row]] for nbest, ranks in zip(transcripts, best_ranks, strict=True)
        ]
        for row, scale in enumerate(scales)
    }


def install(**pruning: Unpack[PruningOptions]) -> Patch:
    """Replace the three prefix searches in `icefall.decode`, before a script imports them.

    `uninstall()`, or the end of a `with install(...):` block, undoes it.

    Args:
        **pruning: `top_n`, `relative_threshold` and `strict_pruning`.

    Example:
        fltop.icefall.install()
        from icefall.decode import ctc_prefix_beam_search
    """
    PruningRule(**pruning)  # Validate before patching.
    host_module = importlib.import_module("icefall.decode")
    for function in (
        ctc_prefix_beam_search,
        ctc_prefix_beam_search_shallow_fussion,
        ctc_prefix_beam_search_attention_decoder_rescoring,
    ):
        _patch.replace(host_module, function.__name__, partial(function, **pruning))
    return _patch


def uninstall() -> None:
    """Restore icefall's prefix searches.

    Example:
        fltop.icefall.uninstall()
    """
    _patch.undo()


def _get_vocab_size(ctc_output: torch.Tensor) -> int:
    return validate_emissions(ctc_output, ("B", "T", "V")).shape[2]


def _make_rule(beam: int, relative_threshold: float, overrides: PruningOptions) -> PruningRule:
    check_count("beam", beam, MAX_BEAM_SIZE // 2)
    defaults: PruningOptions = {"top_n": beam, "relative_threshold": relative_threshold}
    # Without a lexicon every token is usable, and icefall considers only the top `beam` tokens.
    return replace(PruningRule(**defaults | overrides), strict_pruning=True)


def _build_engine(
    vocab_size: int, blank: int, beam: int, rule: PruningRule, nbest: int, lm: FusedLm | None = None
) -> Engine:
    options = select_keys(vars(rule), PRUNING_NAMES) | {
        "blank": blank,
        "separator": blank,  # There are no words to separate.
        "beam_size": 2 * beam,  # Each prefix has a blank and a non-blank hypothesis.
        "beam_threshold": -rule.log_threshold,  # The same threshold as for tokens.
        "log_add": True,
        "nbest": nbest,
        **({} if lm is None else {"lm_unit": "token", "lm_weight": 1.0}),
    }
    names = [f"t{token}" for token in range(vocab_size)]
    return build_engine(names, lm, None, options, CompatibilityOptions(outputs_tokens=True))


_get_cached_engine = lru_cache(maxsize=8)(_build_engine)


def _decode_in_lockstep(engine: Engine, sparse: SparseFrames) -> list[list[int]]:
    """Decode the utterances of `sparse` frame by frame, so that a neural LM can batch them."""
    searches = [engine.acquire_search(is_small=True) for _ in sparse.spans]
    for search in searches:
        search.init_decoding()
    for frame in range(sparse.lengths.max()):
        for search, (start, stop) in zip(searches, sparse.spans.tolist(), strict=True):
            if start + frame < stop:
                search.advance_decoding(
                    sparse._replace(spans=np.array([[start + frame, start + frame + 1]]))
                )
                search.get_best_paths()  # Marks the beam's prefixes as pending in the LM.
    return [_build_token_ids(search.finalize_decoding())[0] for search in searches]


def _build_token_ids(paths: BestPaths) -> list[list[int]]:
    count_frames(_PLUGIN, paths.sparse.lengths)
    tokens = paths.tokens.tolist()
    return [tokens[utterance[0][1]] for utterance in paths.utterances]


def _build_hypothesis_lists(paths: BestPaths) -> list[HypothesisList]:
    count_frames(_PLUGIN, paths.sparse.lengths)
    paths = paths.expand_nbest()
    tokens, frames = paths.tokens.tolist(), paths.token_frames.tolist()
    return [
        HypothesisList(
            {
                tuple(tokens[token_slice]): Hypothesis(
                    tokens[token_slice],
                    torch.tensor([score], dtype=torch.float32),
                    timestamp=frames[token_slice],
                )
                for score, token_slice, _ in utterance
            }
        )
        for utterance in paths.utterances
    ]
