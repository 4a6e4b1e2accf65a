from .hypotheses import Hypothesis as Hypothesis
from .hypotheses import HypothesisList as HypothesisList
from .prefix_search import ctc_prefix_beam_search as ctc_prefix_beam_search
from .prefix_search import (
    ctc_prefix_beam_search_attention_decoder_rescoring as ctc_prefix_beam_search_attention_decoder_rescoring,  # noqa: E501
)
from .prefix_search import (
    ctc_prefix_beam_search_shallow_fussion as ctc_prefix_beam_search_shallow_fussion,
)
from .prefix_search import install as install
from .prefix_search import uninstall as uninstall
