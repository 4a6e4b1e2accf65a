"""The analyses of the FLToP paper (arXiv 2510.09085), for any model."""

from dataclasses import dataclass

import numpy as np

from fltop.decoder.decoder import Decoder
from fltop.pruning.emissions import is_tensor
from fltop.tuning.dev_set import DevSet, Options, Trial

PAPER_TOP_N, PAPER_THRESHOLD = 4, 0.007
PRUNING_RULES: dict[str, Options] = {
    "all tokens": {"top_n": None, "relative_threshold": 0},
    "top 4": {"top_n": PAPER_TOP_N, "relative_threshold": 0},
    "FLToP": {"top_n": PAPER_TOP_N, "relative_threshold": PAPER_THRESHOLD},
}
_TOP_N_SWEEP = (1, 2, 3, 4, 6, 8, 16, 64, 256, 1024, 4096)
_THRESHOLD_SWEEP = (1e-6, 1e-5, 1e-4, 1e-3, 3e-3, PAPER_THRESHOLD, 0.02, 0.05, 0.2, 0.5)


@dataclass(frozen=True)
class Study:
    """The measurements of `study`. A token's rank is 0 if it has the best score in its frame.

    Example:
        plot.draw_study(study(dev, decoder)).savefig("study.png")
    """

    rank_counts: np.ndarray  # (V,): frames of the unpruned best paths, by their token's rank.
    mean_probabilities: np.ndarray  # (V,): by rank, over all frames.
    hypotheses: dict[str, np.ndarray]  # The beam's size after each frame, by PRUNING_RULES' key.
    by_top_n: list[Trial]  # With R = 0. The last trial keeps all tokens.
    by_threshold: list[Trial]  # With N = PAPER_TOP_N.


def study(dev: DevSet, decoder: Decoder) -> Study:
    """Decode `dev` with strict pruning over a range of N and R, at `decoder`'s beam and weights.

    Example:
        wers = [trial.wer for trial in study(DevSet(emissions, references), decoder).by_top_n]
    """
    decoder = decoder.with_options(strict_pruning=True)
    dev.check_decodable(decoder)
    vocab_size, utterances = len(decoder.tokens), list(filter(len, dev.emissions))
    profiles = {
        name: list(map(decoder.with_options(**rule).profile, utterances))
        for name, rule in PRUNING_RULES.items()
    }
    rank_counts, probability_sums = np.zeros(vocab_size, int), np.zeros(vocab_size)
    for emissions, (_, _, best_path) in zip(utterances, profiles["all tokens"], strict=True):
        scores = np.asarray(
            emissions.detach().float().cpu() if is_tensor(emissions) else emissions, float
        )
        ranks = (scores > scores[np.arange(len(best_path)), best_path, None]).sum(axis=1)
        rank_counts += np.bincount(ranks, minlength=vocab_size)
        ratios = np.exp(np.sort(scores)[:, ::-1] - scores.max(axis=1, keepdims=True))
        probability_sums += (ratios / ratios.sum(axis=1, keepdims=True)).sum(axis=0)
    return Study(
        rank_counts,
        probability_sums / dev.frame_count,
        hypotheses={
            name: np.concatenate([beam_sizes for _, beam_sizes, _ in rule_profiles])
            for name, rule_profiles in profiles.items()
        },
        by_top_n=[
            dev.run_trial(decoder, {"top_n": top_n, "relative_threshold": 0})
            for top_n in (*_TOP_N_SWEEP, None)
            if top_n is None or top_n < vocab_size - 1
        ],
        by_threshold=[
            dev.run_trial(decoder, {"top_n": PAPER_TOP_N, "relative_threshold": threshold})
            for threshold in _THRESHOLD_SWEEP
        ],
    )
