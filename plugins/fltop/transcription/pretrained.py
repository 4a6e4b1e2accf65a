"""A Hugging Face CTC model, as a source of emissions. It needs the `transcribe` extra."""

import glob
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from fltop.files.hub import explain_load_errors, resolve_model_directory, summarize_error
from fltop.files.text import FilePath
from fltop.transcription import DEFAULT_MODEL
from fltop.vocabulary.token_formats import read_pretrained_tokens

_MIN_SAMPLES = 4000  # Covers the receptive field of the input convolutions (LASR: 2,320).
_PROBE_SAMPLES = 15_360  # A multiple of every common frame shift: 160, 320, 640, 960, 1280, ...
# In samples. With some strides, padding leaks into the last frame only at certain lengths.
_PADDING_PROBE_LENGTHS = *range(8000, 10_600, 163), 24_000


class PretrainedModel:
    """A CTC model from the hub or a directory. Remote code is never executed.

    Args:
        name: the model's name on the hub, or its directory.
        device: such as "cpu" or "cuda:1". The default is CUDA if it is available.
        dtype: the data type of the network's weights and inputs.
        language: selects the tokens and the adapter of a multilingual model such as MMS.
    """

    def __init__(
        self,
        name: FilePath = DEFAULT_MODEL,
        device: str | None = None,
        dtype: torch.dtype = torch.float32,
        language: str | None = None,
    ) -> None:
        self.name = str(name)
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype = dtype
        try:
            torch.zeros(1, device=self.device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"cannot use the device {self.device!r}: {summarize_error(error)}"
            ) from None
        config = self._load_component(transformers.AutoConfig)
        if type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
            raise ValueError(f"{name} is a {config.model_type} model, not a CTC model")
        self._feature_extractor = self._load_component(transformers.AutoFeatureExtractor)
        self.sample_rate: int = self._feature_extractor.sampling_rate
        self._vocabulary = read_pretrained_tokens(name, language)
        self.tokens, self.separator = self._vocabulary.names, self._vocabulary.separator
        self._adapter_options = self._get_adapter_options(language)

    @cached_property
    def blank(self) -> int:
        """Blank's index. Among several candidates, it is the one that scores best on silence."""
        candidates = self._vocabulary.blank_candidates
        if len(candidates) == 1:
            return candidates[0]
        silence = self.compute_emissions(np.zeros(self.sample_rate, np.float32))
        return candidates[silence[:, candidates].sum(0).argmax()]

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_component(transformers.AutoTokenizer)

    def compute_emissions(self, samples: np.ndarray) -> np.ndarray:
        """Return (T, V) float32 log-probabilities for mono `samples` at `self.sample_rate`."""
        return self.compute_batch_emissions([samples])[0].cpu().numpy()

    def compute_batch_emissions(self, batch: list[np.ndarray]) -> list[torch.Tensor]:
        """`compute_emissions` for all of `batch` in one pass. The results stay on the device.

        The items must have equal lengths, unless the model `is_padding_invariant`.
        """
        batch = [np.pad(samples, (0, max(_MIN_SAMPLES - len(samples), 0))) for samples in batch]
        is_padded = len(set(map(len, batch))) > 1
        options = {"padding": True, "return_attention_mask": True} if is_padded else {}
        inputs = self._feature_extractor(
            batch, sampling_rate=self.sample_rate, return_tensors="pt", **options
        )
        with torch.inference_mode():
            logits = self._network(**inputs.to(self.device, dtype=self.dtype)).logits
            emissions = logits.float().log_softmax(-1)
        if not is_padded:
            return list(emissions)
        mask = inputs["padding_mask" if "padding_mask" in inputs else "attention_mask"]
        lengths = self._count_frames(mask.sum(-1)).tolist()
        return [item[:length] for item, length in zip(emissions, lengths, strict=True)]

    @cached_property
    def is_padding_invariant(self) -> bool:
        """Whether padding changes no emissions. No config says so, so it is measured."""
        if self._count_frames is None:
            return False
        rng = np.random.default_rng(0)
        batch = [rng.normal(0, 0.1, length).astype(np.float32) for length in _PADDING_PROBE_LENGTHS]
        unpadded = (self.compute_batch_emissions([samples])[0] for samples in batch)
        # Alone, Parakeet can emit one more frame, which its own mask marks as padding.
        return all(
            len(expected) - len(actual) in (0, 1)
            and torch.allclose(actual, expected[: len(actual)], rtol=0.005, atol=0.005)
            for actual, expected in zip(self.compute_batch_emissions(batch), unpadded, strict=True)
        )

    @cached_property
    def _count_frames(self) -> Any:
        """The network's function from input lengths to frame counts, or None if it has none."""
        names = "_get_feat_extract_output_lengths", "_get_subsampling_output_length"
        return next(filter(None, (getattr(self._network, name, None) for name in names)), None)

    @cached_property
    def samples_per_frame(self) -> int:
        """The frame shift. It is measured, because model configs have no common field for it."""
        base_count, extended_count = (
            len(self.compute_emissions(np.zeros(_MIN_SAMPLES + extra, np.float32)))
            for extra in (0, _PROBE_SAMPLES)
        )
        if (frame_count := extended_count - base_count) <= 0 or _PROBE_SAMPLES % frame_count:
            raise ValueError(
                f"{self.name} has no integer frame shift: {_PROBE_SAMPLES} samples give "
                f"{frame_count} frames"
            )
        return _PROBE_SAMPLES // frame_count

    @cached_property
    def _network(self) -> Any:
        # transformers' warning about unused weights is harmless, but looks like an error.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            network, loading_info = self._load_component(
                transformers.AutoModelForCTC,
                dtype=self.dtype,
                weights_only=True,
                output_loading_info=True,
                **self._adapter_options,
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
        # transformers initializes missing weights randomly. The mask embedding is training-only.
        if missing := sorted(
            key for key in loading_info["missing_keys"] if "masked_spec" not in key
        ):
            raise ValueError(f"{self.name} is not trained for CTC: its weights lack {missing[0]}")
        return network.to(self.device).eval()

    def _get_adapter_options(self, requested_language: str | None) -> dict[str, Any]:
        """Return the loader options for an MMS adapter, which contains a language's CTC head."""
        if (language := self._vocabulary.language) is None:
            return {}
        pattern = f"adapter.{glob.escape(language)}.*"
        if any(resolve_model_directory(self.name, [pattern]).glob(pattern)):
            return {"target_lang": language, "ignore_mismatched_sizes": True}
        if requested_language and requested_language != read_pretrained_tokens(self.name).language:
            raise ValueError(f"{self.name} lacks adapter.{language}.safetensors")
        return {}

    def _load_component(self, loader: Any, **options: Any) -> Any:
        with explain_load_errors(self.name):
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
