"""Model sizes, each with its training settings."""

from dataclasses import dataclass

from model import ModelConfig


@dataclass(frozen=True)
class Preset:
    model: ModelConfig
    max_duration: float  # Seconds of audio per batch and process.
    learning_rate: float  # At the end of the warm-up.
    warmup_steps: int
    mask_fraction: float  # SpecAugment's limit on the masked frames, and on the bins per mask.


# The first two are for CPUs, where dropout is slow and runs are too short to need it.
PRESETS = {
    "tiny": Preset(
        ModelConfig(dim=64, layers=2, heads=2, kernel_size=15, front_channels=16, dropout=0.0),
        max_duration=30,
        learning_rate=5e-3,
        warmup_steps=100,
        mask_fraction=0.05,
    ),
    "small": Preset(
        ModelConfig(dim=144, layers=6, heads=2, kernel_size=15, front_channels=32, dropout=0.0),
        max_duration=60,
        learning_rate=2e-3,
        warmup_steps=500,
        mask_fraction=0.15,
    ),
    "medium": Preset(
        ModelConfig(dim=256, layers=12, heads=4, kernel_size=31, front_channels=128, dropout=0.1),
        max_duration=300,
        learning_rate=1e-3,
        warmup_steps=10_000,
        mask_fraction=0.3,
    ),
    "large": Preset(
        ModelConfig(dim=512, layers=12, heads=8, kernel_size=31, front_channels=256, dropout=0.1),
        max_duration=300,
        learning_rate=8e-4,
        warmup_steps=25_000,
        mask_fraction=0.3,
    ),
}
