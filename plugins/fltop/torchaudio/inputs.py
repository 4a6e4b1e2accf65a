"""Conversion of the arguments that torchaudio accepts to the forms that fltop requires."""

import math
from typing import Any

import torch

from fltop.decoder.model import CtcEngine
from fltop.options import OPTIONS


def drop_extra_columns(emissions: Any, engine: CtcEngine) -> Any:
    """Return `emissions[..., :vocab_size]`. A model's output layer is often padded."""
    vocab_size, shape = len(engine.model.tokens.names), getattr(emissions, "shape", ())
    if not shape or shape[-1] <= vocab_size:
        return emissions
    with engine.warn_on_error:
        raise ValueError(
            f"the emissions have {shape[-1]} columns for {vocab_size} tokens, "
            f"so only the first {vocab_size} are read"
        )
    return emissions[..., :vocab_size]


def convert_lengths(lengths: Any) -> Any:
    """Flatten `lengths` of shape (B, 1), and round fractional frame counts down."""
    if not isinstance(lengths, torch.Tensor):
        return lengths
    lengths = lengths[:, 0] if lengths.shape[1:] == (1,) else lengths
    # Relative lengths (all <= 1) are left unchanged, so that validation rejects them.
    return lengths.floor() if lengths.is_floating_point() and (lengths > 1).any() else lengths


def convert_numeric_options(**options: Any) -> dict[str, Any]:
    """Unwrap single-element tensors and arrays in `options`, and clamp values to fltop's ranges.

    flashlight accepts both. An out-of-range count or weight means "all" or "never" there, as the
    clamped value does here.
    """
    for name, value in options.items():
        option = OPTIONS[name]
        value = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
        if option.value_type is bool:
            value = bool(value) if value in (0, 1, None) else value
        elif isinstance(value, int | float) and not math.isnan(value):
            value = min(value, option.max_value)
            value = max(value, option.min_value) if option.min_value < 0 else value
        options[name] = value
    return options
