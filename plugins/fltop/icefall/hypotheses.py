"""N-best lists, with the attributes and methods of those in `icefall.decode`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

Key = tuple[int, ...]


@dataclass
class Hypothesis:
    """One transcript. Each score is a tensor of one element.

    The search sums the alignments that end in blank with those that do not, so
    `log_prob_blank` holds all of `log_prob`.

    Attributes:
        ys: the ids of its tokens.
        timestamp: the start frame of each token.
        log_prob: the logarithm of the sum over its alignments.
        tot_score: `log_prob` plus `lm_score`.

    Example:
        token_ids, score = hypothesis.ys, hypothesis.log_prob.item()
    """

    ys: list[int] = field(default_factory=list)
    log_prob_blank: torch.Tensor = field(default_factory=lambda: torch.zeros(1))
    log_prob_non_blank: torch.Tensor = field(default_factory=lambda: torch.full((1,), -math.inf))
    timestamp: list[int] = field(default_factory=list)
    lm_score: torch.Tensor = field(default_factory=lambda: torch.zeros(1))
    # Only icefall's shallow fusion sets these, and it returns no hypotheses.
    lm_log_probs: Any = None
    state: Any = None
    LODR_state: Any = None
    Ngram_state: Any = None
    context_state: Any = None

    @property
    def log_prob(self) -> torch.Tensor:
        return torch.logaddexp(self.log_prob_blank, self.log_prob_non_blank)

    @property
    def tot_score(self) -> torch.Tensor:
        return self.log_prob + self.lm_score

    @property
    def key(self) -> Key:
        return tuple(self.ys)

    def clone(self) -> "Hypothesis":
        return replace(self)


class HypothesisList:
    """An utterance's hypotheses by their keys. The search lists the best first.

    Example:
        texts = [sp.decode(hypothesis.ys) for hypothesis in hypotheses]
    """

    def __init__(self, data: dict[Key, Hypothesis] | None = None) -> None:
        self.data = {} if data is None else data

    def add(self, hyp: Hypothesis) -> None:
        """Add `hyp`, or add its probability to that of the hypothesis with the same key."""
        existing = self.data.setdefault(hyp.key, hyp)
        if existing is not hyp:
            existing.log_prob_blank = existing.log_prob_blank.logaddexp(hyp.log_prob_blank)
            existing.log_prob_non_blank = existing.log_prob_non_blank.logaddexp(
                hyp.log_prob_non_blank
            )

    def remove(self, hyp: Hypothesis) -> None:
        del self.data[hyp.key]

    def get_most_probable(self, length_norm: bool = False) -> Hypothesis:
        return next(iter(self.topk(1, length_norm)))

    def topk(self, k: int, length_norm: bool = False) -> "HypothesisList":
        """Return the `k` best hypotheses, by score per token if `length_norm`."""

        def compute_cost(hyp: Hypothesis) -> float:
            return -hyp.tot_score.item() / (max(len(hyp.ys), 1) if length_norm else 1)

        return HypothesisList({hyp.key: hyp for hyp in sorted(self, key=compute_cost)[:k]})

    def filter(self, threshold: torch.Tensor | float) -> "HypothesisList":
        """Return the hypotheses whose `tot_score` exceeds `threshold`."""
        return HypothesisList({hyp.key: hyp for hyp in self if hyp.tot_score > threshold})

    def __contains__(self, key: Key) -> bool:
        return key in self.data

    def __getitem__(self, key: Key) -> Hypothesis:
        return self.data[key]

    def __iter__(self) -> Iterator[Hypothesis]:
        return iter(self.data.values())

    def __len__(self) -> int:
        return len(self.data)
