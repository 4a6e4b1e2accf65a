"""Choose a sentencepiece vocabulary size from a corpus (arXiv 2406.02563 and 2605.14427).

A size n is weighed against Θ(n), the number of tokens that encode the corpus, and Δ(n), the
ratio of the largest token counts to the smallest. See docs/vocab-size.md.

Example:
    advice = fltop.calculus.recommend("data/train/text", model_type="bpe")
    print(advice.size)
    advice.save("data/lang_bpe")
"""

try:
    import scipy  # noqa: F401
    import sentencepiece  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"{error.name} is missing; it comes with the calculus extra") from None

from fltop.calculus.advice import Advice, recommend
from fltop.calculus.bpe import BpeSweep
from fltop.calculus.corpus import Corpus, Utterance, read_utterances
from fltop.calculus.cost import Choice, Cost, Solution, Spread, choose, solve, spread
from fltop.calculus.curve import Curve, Fit
from fltop.calculus.trainer import ICEFALL, PAPER, TrainerOptions
from fltop.calculus.unigram import UnigramSweep

__all__ = [
    "ICEFALL",
    "PAPER",
    "Advice",
    "BpeSweep",
    "Choice",
    "Corpus",
    "Cost",
    "Curve",
    "Fit",
    "Solution",
    "Spread",
    "TrainerOptions",
    "UnigramSweep",
    "Utterance",
    "choose",
    "read_utterances",
    "recommend",
    "solve",
    "spread",
]
