"""A Conformer with a CTC output layer, at 25 frames per second."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchaudio.models import Conformer

MEL_BINS = 80


@dataclass(frozen=True)
class ModelConfig:
    dim: int
    layers: int
    heads: int
    kernel_size: int
    front_channels: int
    dropout: float


class ConformerCtc(nn.Module):
    """There is no positional encoding: the convolutions encode order, at any input length."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        channels = config.front_channels
        self.subsample = nn.Sequential(
            nn.Conv2d(1, channels, kernel_size=3, stride=2),
            nn.ReLU(),
            nn.Conv2d(channels, channels, kernel_size=3, stride=2),
            nn.ReLU(),
        )
        self.embed = nn.Sequential(
            nn.Linear(channels * compute_subsampled_length(MEL_BINS), config.dim),
            nn.LayerNorm(config.dim),
        )
        self.encoder = Conformer(
            input_dim=config.dim,
            num_heads=config.heads,
            ffn_dim=4 * config.dim,
            num_layers=config.layers,
            depthwise_conv_kernel_size=config.kernel_size,
            dropout=config.dropout,
        )
        self.output = nn.Linear(config.dim, vocab_size)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T, 80) `features` and (B,) `lengths` to (B, T/4, V) log-probs and lengths."""
        images = features.unsqueeze(1).to(memory_format=torch.channels_last)
        frames = self.embed(self.subsample(images).permute(0, 2, 3, 1).flatten(2))
        frames, lengths = self.encoder(frames, compute_subsampled_length(lengths))
        return self.output(frames).float().log_softmax(-1), lengths


def compute_subsampled_length[Length: (int, Tensor)](length: Length) -> Length:
    """Return the output length of two unpadded convolutions of size 3 and stride 2."""
    return ((length - 1) // 2 - 1) // 2
