"""Checkpoints: written atomically, versioned, and loaded without executing code."""

import os
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fltop.files.atomic import atomic_write
from model import ConformerCtc, ModelConfig

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]


def make_checkpoint_header(config: ModelConfig, tokens: list[str]) -> Checkpoint:
    """Return the fields that every checkpoint has in addition to `weights`."""
    return {"format": FORMAT_VERSION, "config": asdict(config), "tokens": tokens}


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())  # Otherwise a power failure could leave an empty file.


def load_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError, RuntimeError, EOFError, OSError:
            raise ValueError(f"{path} is damaged, or contains more than plain data") from None
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise ValueError(f"{path} is not a checkpoint of this recipe")
    if checkpoint["format"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {checkpoint['format']}, and this fltop reads "
            f"{FORMAT_VERSION}; upgrade it"
        )
    return checkpoint


def load_model(path: Path) -> ConformerCtc:
    checkpoint = load_checkpoint(path)
    model = ConformerCtc(ModelConfig(**checkpoint["config"]), len(checkpoint["tokens"]))
    model.load_state_dict(checkpoint["weights"])
    return model.eval()
