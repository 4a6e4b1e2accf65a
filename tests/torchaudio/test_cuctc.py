import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchaudio.models.decoder import CUCTCDecoder, CUCTCHypothesis

from fltop.evaluation.wer import count_errors
from fltop.torchaudio import cuda_ctc_decoder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NO_PRUNING = {"top_n": None, "relative_threshold": 0, "blank_skip_threshold": 1}


def make_log_probs(*shape, seed=0):
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)


def compute_log_likelihood(emissions, tokens, blank):
    targets = torch.as_tensor(tokens)[None]
    lengths = [len(emissions)], [len(tokens)]
    return -torch.nn.functional.ctc_loss(emissions[:, None], targets, *lengths, blank, "sum").item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("blank", [0, 2, 3])
def test_cuda_ctc_decoder_scores_are_ctc_likelihoods(device, blank):
    batch, lengths = make_log_probs(6, 7, 4, seed=blank), torch.tensor([7, 7, 6, 5, 3, 1])
    decoder = cuda_ctc_decoder(list("wxyz"), nbest=4, beam_size=2000, blank_id=blank, **NO_PRUNING)
    results = decoder(batch.to(device), lengths.to(device, torch.int32))
    for emissions, length, hypotheses in zip(batch, lengths, results, strict=True):
        assert len({tuple(hypothesis.tokens.tolist()) for hypothesis in hypotheses}) == 4
        for tokens, words, score in hypotheses:
            assert score == pytest.approx(
                compute_log_likelihood(emissions[:length], tokens, blank), abs=1e-4
            )
            assert words == ["wxyz"[token] for token in tokens]


def test_blank_skip_threshold_makes_blank_certain():
    emissions = torch.tensor([[0.1, 0.8, 0.1], [0.96, 0.03, 0.01], [0.1, 0.8, 0.1]]).log()
    certain = emissions.clone()
    certain[1] = torch.tensor([0, -1e4, -1e4])
    for threshold, effective in (0.95, certain), (0.97, emissions):
        best = cuda_ctc_decoder(["-", "a", "b"], blank_skip_threshold=threshold)(emissions[None])[
            0
        ][0]
        assert best.tokens.tolist() == [1, 1]
        assert best.score == pytest.approx(compute_log_likelihood(effective, [1, 1], 0), abs=1e-5)


def test_blank_skip_threshold_ignores_logits():
    logits = torch.tensor([[[3.0, 9.0, 0.0], [-0.03, -9.0, 0.0]]])
    assert cuda_ctc_decoder(["-", "a", "b"])(logits)[0][0].words == ["a", "b"]


def test_cuda_ctc_decoder_returns_torchaudio_types():
    decoder = pickle.loads(pickle.dumps(cuda_ctc_decoder(["-", "a", "b"])))
    best = pickle.loads(pickle.dumps(decoder(make_log_probs(1, 9, 3), torch.tensor([9]))))[0][0]
    assert isinstance(decoder, CUCTCDecoder) and isinstance(best, CUCTCHypothesis)
    assert best.tokens.dtype == torch.int32 and best.tokens.is_cpu  # As torchaudio's kernel has it.
    assert isinstance(best.score, float) and best.score.item() == best.score


def test_cuda_ctc_decoder_works_with_cpu_build_of_torchaudio():
    program = """
import sys, torch
sys.modules["torchaudio.models.decoder._cuda_ctc_decoder"] = None
from fltop.torchaudio import cuda_ctc_decoder
print(cuda_ctc_decoder(["-", "a"])(torch.tensor([[[-9.0, 0.0]]]))[0][0].words)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['a']"


@pytest.mark.parametrize(
    "options",
    [{"blank_skip_threshold": 0}, {"blank_skip_threshold": 1.5}, {"beam_size": 0}, {"blank_id": 3}],
)
def test_cuda_ctc_decoder_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("_id")):
        cuda_ctc_decoder(["-", "a", "b"], **options)


def pad_batch(emissions, device):
    batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, emissions)), True, math.nan)
    return batch.to(device), torch.tensor(list(map(len, emissions)), dtype=torch.int32).to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_cuda_ctc_decoder_decodes_word_pieces_with_blank_last(data, utterances, device):
    emissions, references = utterances("parakeet", "dev-other")
    decoder = cuda_ctc_decoder(data / "parakeet/tokens.txt", blank_skip_threshold=1)
    results = [hypotheses[0] for hypotheses in decoder(*pad_batch(emissions, device))]
    texts = ["".join(best.words).replace("▁", " ") for best in results]
    assert count_errors(references, texts).percent < 5
    exact = [
        compute_log_likelihood(torch.from_numpy(x), b.tokens, 1024)
        for x, b in zip(emissions, results, strict=True)
    ]
    pruned_mass = np.subtract(
        exact, [best.score for best in results]
    )  # The pruned alignments' share.
    assert pruned_mass.min() > -1e-3 and np.median(pruned_mass) < 0.01


def test_lexicon_and_lm_lower_the_wer(data, utterances):
    emissions, references = utterances("wav2vec2", "dev-other")
    tokens, batch = data / "wav2vec2/tokens.txt", pad_batch(emissions, "cpu")
    plain = ["".join(h[0].words).replace("|", " ") for h in cuda_ctc_decoder(tokens)(*batch)]
    decoder = cuda_ctc_decoder(
        tokens, lm=data / "lm/3gram-pruned.arpa.gz", lexicon=data / "wav2vec2/lexicon.txt"
    )
    with_lm = [" ".join(hypotheses[0].words) for hypotheses in decoder(*batch)]
    assert count_errors(references, with_lm).errors < count_errors(references, plain).errors
