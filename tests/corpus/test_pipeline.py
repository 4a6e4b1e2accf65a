import numpy as np
import pytest
import torch
import transformers

from fltop.corpus.pipeline import BatchRunner
from fltop.transcription.pretrained import PretrainedModel
from tiny_models import save_letter_model, save_parakeet

RNG = np.random.default_rng(0)
INPUTS = [RNG.normal(0, 0.1, n).astype(np.float32) for n in (9000, 30_000, 100, 30_000, 17_001)]


def save_layer_norm_model(directory):
    save_letter_model(directory, feat_extract_norm="layer", do_stable_layer_norm=True)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(directory)
    return directory


def record_batch_sizes(model, max_size=None):
    """Return a list of the sizes of the network's batches. Larger ones than `max_size` fail."""
    sizes = []

    def record_size(_module, _arguments, inputs):
        size = len(next(iter(inputs.values())))
        if max_size and size > max_size:
            raise torch.cuda.OutOfMemoryError
        sizes.append(size)

    _ = model.is_padding_invariant, model.blank
    model._network.register_forward_pre_hook(record_size, with_kwargs=True)
    return sizes


@pytest.mark.parametrize(
    ("save_model", "max_size", "expected_sizes"),
    [
        (save_letter_model, None, [2, 1, 1, 1]),  # Its group norm depends on padding.
        (save_layer_norm_model, None, [5]),
        (save_layer_norm_model, 2, [2, 1, 2]),
        (save_parakeet, None, [5]),
    ],
)
def test_batches_match_single_inputs(tmp_path, save_model, max_size, expected_sizes):
    model = PretrainedModel(save_model(tmp_path), "cpu")
    expected = list(map(model.compute_emissions, INPUTS))
    sizes = record_batch_sizes(model, max_size)
    actual = BatchRunner(model, 10, allow_half=False).compute_emissions(INPUTS)
    assert sizes == expected_sizes
    for actual_emissions, expected_emissions in zip(actual, expected, strict=True):
        # Alone, Parakeet can emit one more frame, which its own attention mask marks as padding.
        assert len(expected_emissions) - len(actual_emissions) in (0, save_model is save_parakeet)
        expected_emissions = expected_emissions[: len(actual_emissions)]
        np.testing.assert_allclose(actual_emissions, expected_emissions, atol=1e-3)


@pytest.mark.parametrize("overflows", [False, True])
def test_half_precision_is_used_only_if_it_agrees_with_float32(tmp_path, caplog, overflows):
    model = PretrainedModel(save_layer_norm_model(tmp_path), "cpu")
    model._network.lm_head.bias.data[5] = 1e6 if overflows else 100
    runner, samples = BatchRunner(model, 0, allow_half=True), np.tile(INPUTS[1], 12)
    first, second = runner.compute_emissions([samples, samples])
    np.testing.assert_array_equal(first, model.compute_emissions(samples))
    assert torch.equal(first, second) == ("float32 is used" in caplog.text) == overflows
    torch.testing.assert_close(first, second, rtol=0.01, atol=0.5)
