"""icefall's context graph, LODR n-gram and neural LM, combined into one callback LM.

Each scorer has a `start_state`. `score_token` returns the next state and the token's weighted
score, and `score_end` the score of ending in a state. As in icefall, no LM scores the sentence end.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

# Each active state of the n-gram's FST, and its cost above the minimum.
NgramState = tuple[tuple[int, float], ...]


class FusedLm:
    """The sum of `scorers`, with the interface of torchaudio's `CTCDecoderLM`."""

    def __init__(self, scorers: list[Any]) -> None:
        self._scorers = scorers

    def start(self, start_with_nothing: bool) -> tuple[Any, ...]:
        return tuple(scorer.start_state for scorer in self._scorers)

    def score(self, state: tuple[Any, ...], index: int) -> tuple[tuple[Any, ...], float]:
        pairs = zip(self._scorers, state, strict=True)
        next_state, scores = zip(
            *(scorer.score_token(substate, index) for scorer, substate in pairs), strict=True
        )
        return next_state, sum(scores)

    def finish(self, state: tuple[Any, ...]) -> tuple[tuple[Any, ...], float]:
        pairs = zip(self._scorers, state, strict=True)
        return state, sum(scorer.score_end(substate) for scorer, substate in pairs)


class ContextScorer:
    """A `ContextGraph`, which adds a bonus per matched token and retracts it on a mismatch."""

    def __init__(self, graph: Any) -> None:
        self._graph, self.start_state = graph, graph.root

    def score_token(self, state: Any, token: int) -> tuple[Any, float]:
        score, state, _ = self._graph.forward_one_step(state, token)
        return state, score

    def score_end(self, state: Any) -> float:
        return self._graph.finalize(state)[0]

    def compute_max_bonus(self) -> float:
        """Return the highest total bonus of any phrase."""
        states = [self.start_state]
        for state in states:
            states += state.next.values()
        return max(state.node_score + state.output_score for state in states)


class LodrScorer:
    """An `NgramLm`, whose score LODR subtracts by a negative scale."""

    def __init__(self, lm: Any, scale: float) -> None:
        self._lm, self._scale = lm, scale
        self.start_state: NgramState = ((lm.lm.start, 0.0),)
        self.score_token = cache(self._compute_transition)

    def score_end(self, state: NgramState) -> float:
        return 0.0

    def _compute_transition(self, state: NgramState, token: int) -> tuple[NgramState, float]:
        costs: dict[int, float] = {}
        for source, source_cost in state:
            for target, cost in zip(*self._lm.get_next_state_and_cost(source, token), strict=True):
                costs[target] = min(costs.get(target, math.inf), source_cost + cost)
        if not costs:  # With a negative scale, an unknown token would otherwise score +inf.
            return state, 0.0
        min_cost = min(costs.values())
        next_state = tuple((target, cost - min_cost) for target, cost in costs.items())
        return next_state, -self._scale * min_cost


@dataclass(eq=False)
class _Prefix:
    tokens: list[int]  # For an RNN, only the last token.
    rnn_state: Any  # (h, c) before that token; after it once `log_probs` is set.
    log_probs: torch.Tensor | None = None


class NeuralLmScorer:
    """An `LmScorer`. It is evaluated lazily, in one batch for all pending prefixes.

    Most new prefixes are pruned immediately. One that is passed to `score_end` is in the beam, so
    it becomes pending. The batch runs when a prefix without `log_probs` is extended.
    """

    def __init__(self, scorer: Any, device: torch.device) -> None:
        self._scorer, self._device, self._is_rnn = scorer, device, scorer.lm_type == "rnn"
        self.start_state = _Prefix([getattr(scorer, "sos_id", 1)], None)
        self._pending: dict[_Prefix, None] = {}

    def score_token(self, prefix: _Prefix, token: int) -> tuple[_Prefix, float]:
        if prefix.log_probs is None:
            self._evaluate_prefixes(list(self._pending | {prefix: None}))
            self._pending = {}
        assert prefix.log_probs is not None
        extended = _Prefix([token] if self._is_rnn else [*prefix.tokens, token], prefix.rnn_state)
        return extended, self._scorer.lm_scale * prefix.log_probs[token].item()

    def score_end(self, prefix: _Prefix) -> float:
        if prefix.log_probs is None:
            self._pending[prefix] = None
        return 0.0

    @torch.no_grad()
    def _evaluate_prefixes(self, prefixes: list[_Prefix]) -> None:
        rows = [torch.tensor(prefix.tokens) for prefix in prefixes]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        lengths, rnn_state = torch.tensor(list(map(len, rows)), device=self._device), None
        if prefixes[0].rnn_state is not None:
            hidden_and_cell = zip(*(prefix.rnn_state for prefix in prefixes), strict=True)
            rnn_state = tuple(
                torch.cat(tensors, dim=1).to(self._device) for tensors in hidden_and_cell
            )
        log_probs, next_state = self._scorer.score_token(tokens, lengths, rnn_state)
        next_state = [tensor.cpu() for tensor in next_state] if self._is_rnn else None
        for row, (prefix, log_prob_row) in enumerate(zip(prefixes, log_probs.cpu(), strict=True)):
            prefix.log_probs = log_prob_row
            prefix.rnn_state = next_state and [tensor[:, row : row + 1] for tensor in next_state]
