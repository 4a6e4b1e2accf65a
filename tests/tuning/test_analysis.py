import numpy as np
import pytest
import torch
from torchaudio.functional import forced_align

from fltop import Decoder
from fltop.tuning import DevSet, plot, study


def test_study_ranks_match_a_forced_alignment_of_the_result(data, utterances, tmp_path):
    emissions, references = (values[:12] for values in utterances("parakeet", "dev-other"))
    decoder = Decoder(
        data / "parakeet/tokens.txt", None, data / "parakeet/lexicon.txt", beam_size=20
    )
    logits = [torch.from_numpy(scores + 3) for scores in emissions]
    actual = study(DevSet(logits, references), decoder)

    unpruned, expected_ranks = decoder.with_options(top_n=None, relative_threshold=0), []
    for scores in map(torch.from_numpy, emissions):
        tokens = torch.tensor([unpruned.decode(scores)[0].tokens])
        _, best_path = forced_align(scores[None], tokens, blank=1024)
        expected_ranks += (scores > best_path.T).sum(1).tolist()
    assert max(expected_ranks) > 0
    assert actual.rank_counts.tolist() == np.bincount(expected_ranks, minlength=1025).tolist()
    mean_best_probability = np.exp(np.concatenate(emissions).max(axis=1)).mean()
    assert actual.mean_probabilities[0] == pytest.approx(mean_best_probability, abs=1e-3)

    all_tokens, top_four, pruned = actual.hypotheses.values()
    assert len(all_tokens) == len(expected_ranks) and all_tokens.max() <= 21
    assert all_tokens.mean() > top_four.mean() > pruned.mean() >= 1
    assert actual.by_top_n[-1].options["top_n"] is None and actual.by_top_n[-1].wer < 5
    plot.draw_study(actual).savefig(tmp_path / "study.png", dpi=20)
