"""The state of a training run, and one step of it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from batches import Batch
from checkpoint import Checkpoint, make_checkpoint_header
from model import ConformerCtc
from presets import Preset

MAX_GRADIENT_NORM = 5.0
# The loss is divided by a constant, so that every token has the same weight in every batch.
TYPICAL_TOKENS_PER_SECOND = 8


@dataclass
class Progress:
    """The position of a run. Checkpoints store these field names."""

    epoch: int = 1
    batches: int = 0  # Completed in this epoch by all processes: the sampler's state.
    seconds: float = 0.0  # Of audio in those batches.
    step: int = 0


class Trainer:
    def __init__(
        self, preset: Preset, tokens: list[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.preset, self.device, self.dtype = preset, device, dtype
        self.checkpoint_header = make_checkpoint_header(preset.model, tokens)
        self.progress = Progress()
        self.model = ConformerCtc(preset.model, len(tokens)).to(device)
        # The mean over an epoch's steps is a far better model than the last step's.
        self.epoch_mean = AveragedModel(
            self.model, multi_avg_fn=_update_running_mean, use_buffers=True
        )
        self.epoch_mean.eval()
        self._ddp_model = (
            DistributedDataParallel(self.model) if dist.is_initialized() else self.model
        )
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True
        )
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    @property
    def learning_rate(self) -> float:
        """Linear warm-up, then 1/sqrt(step) decay. It has no final step, so a run can continue."""
        ratio = (self.progress.step + 1) / self.preset.warmup_steps
        return self.preset.learning_rate * min(ratio, 1 / math.sqrt(ratio))

    def train_step(self, batch: Batch) -> float:
        """Update the model on `batch`, and return its summed loss."""
        torch.manual_seed(batch.source.seed)
        loss = self.compute_loss(self._ddp_model, batch)[0] * (not batch.source.is_padding)
        self._optimizer.zero_grad()
        tokens_per_batch = TYPICAL_TOKENS_PER_SECOND * self.preset.max_duration
        self._scaler.scale(loss / tokens_per_batch).backward()
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        # In float16 an overflow is routine: the scaler skips the step, and lowers its scale.
        if not norm.isfinite() and self._scaler.get_scale() <= 1:
            raise ValueError(
                f"training diverged at step {self.progress.step + 1}; lower the learning rate"
            )
        self._optimizer.param_groups[0]["lr"] = self.learning_rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.epoch_mean.update_parameters(self.model)

        self.progress.step += 1
        self.progress.batches += batch.source.step_batch_count
        self.progress.seconds += batch.source.step_seconds
        return loss.item()

    def compute_loss(self, model: torch.nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed loss, the (B, T, V) log-probabilities and their lengths."""
        features = batch.features.to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            emissions, lengths = model(features, batch.feature_lengths.to(self.device))
        targets = batch.targets.to(self.device)
        loss = torch.nn.functional.ctc_loss(
            emissions.transpose(0, 1), targets, lengths, batch.target_lengths, reduction="sum"
        )
        return loss, emissions, lengths

    def start_next_epoch(self) -> None:
        self.progress = Progress(self.progress.epoch + 1, step=self.progress.step)
        self.epoch_mean.n_averaged.zero_()

    def make_epoch_checkpoint(self) -> Checkpoint:
        return self.checkpoint_header | {"weights": self.epoch_mean.module.state_dict()}

    def state_dict(self) -> Checkpoint:
        return self.checkpoint_header | {
            "weights": self.model.state_dict(),
            "epoch_mean": self.epoch_mean.state_dict(),
            "optimiser": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "progress": asdict(self.progress),
        }

    def load_state_dict(self, state: Checkpoint) -> None:
        self.model.load_state_dict(state["weights"])
        self.epoch_mean.load_state_dict(state["epoch_mean"])
        self._optimizer.load_state_dict(state["optimiser"])
        if state["scaler"]:  # Empty unless it was trained in float16.
            self._scaler.load_state_dict(state["scaler"])
        self.progress = Progress(**state["progress"])


def _update_running_mean(means: Any, weights: Any, count: Tensor | int) -> None:
    """Skip batch norm's integer counters, on which torch's default function fails on a GPU."""
    if means[0].is_floating_point():
        torch._foreach_lerp_(means, weights, 1 / (int(count) + 1))
