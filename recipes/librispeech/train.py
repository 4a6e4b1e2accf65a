#!/usr/bin/env python3
"""Train a Conformer with CTC, in one process or under torchrun. Run it again to resume.

The output directory gets `last.pt`, from which a run resumes, `epoch-N.pt`, the mean of the weights
over that epoch, and `tensorboard/`. On SIGTERM and Ctrl-C, the run saves `last.pt` and exits.
"""

import argparse
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from sentencepiece import SentencePieceProcessor
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from batches import Batch, BatchCollator, CutDataset, RankBatch, shard_batches
from checkpoint import load_checkpoint, save_checkpoint
from fltop.evaluation.wer import count_errors
from fltop.files.text import write_text
from fltop.runtime.process import run_script
from methods import decode_greedy
from presets import PRESETS
from trainer import Trainer

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=Path)
    add("--train", type=Path, required=True, help="an output directory of compute_fbank.py")
    add("--dev", type=Path, required=True, help="the same, for validation")
    add("--bpe-model", type=Path, required=True)
    add("--preset", choices=PRESETS, required=True)
    add("--epochs", type=int, required=True)
    add("--max-duration", type=float, help="seconds per batch (default: the preset's)")
    add("--learning-rate", type=float, help="the peak value (default: the preset's)")
    add("--precision", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    add("--workers", type=int, help="data loader processes (default: 4 with a GPU, else 0)")
    add("--save-every", type=float, default=120, metavar="SECONDS")
    add("--seed", type=int, default=0)
    return parser.parse_args()


class TrainingRun:
    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self.args = args
        overrides = {name: vars(args)[name] for name in ("max_duration", "learning_rate")}
        self.preset = dataclasses.replace(
            PRESETS[args.preset], **{name: value for name, value in overrides.items() if value}
        )
        self.tokenizer = SentencePieceProcessor(model_proto=args.bpe_model.read_bytes())
        tokens = self.tokenizer.id_to_piece(list(range(len(self.tokenizer))))
        self.train_set = CutDataset(args.train, self.tokenizer)
        self.dev_set = CutDataset(args.dev, self.tokenizer)
        # These determine the sequence of batches, so a stored batch count is valid only for them.
        self.sampler_config = [args.seed, self.preset.max_duration, self.train_set.cut_count]

        torch.manual_seed(args.seed)
        self.trainer = Trainer(self.preset, tokens, device, select_dtype(args.precision, device))
        args.output.mkdir(parents=True, exist_ok=True)
        self.log_setup()
        self.restore_state()
        # purge_step hides what a killed run logged after its last checkpoint.
        next_step = self.trainer.progress.step + 1
        log_directory = args.output / "tensorboard"
        self.summary_writer = None if RANK else SummaryWriter(log_directory, purge_step=next_step)
        self.last_save_time, self.stop_signal = time.monotonic(), 0
        for signum in STOP_SIGNALS:
            signal.signal(signum, lambda signum, _: setattr(self, "stop_signal", signum))

    def train_epochs(self) -> None:
        while (epoch := self.trainer.progress.epoch) <= self.args.epochs:
            train_loss = self.train_epoch()
            dev_loss, dev_wer = self.validate_model()
            self.log_scalars({"dev/loss": dev_loss, "dev/wer": dev_wer})
            log_info(
                f"epoch {epoch}/{self.args.epochs}: loss {train_loss:.3f}, "
                f"dev loss {dev_loss:.3f}, greedy dev WER {dev_wer:.1f}"
            )
            if RANK == 0:
                path = self.args.output / f"epoch-{epoch}.pt"
                save_checkpoint(path, self.trainer.make_epoch_checkpoint())
            self.trainer.start_next_epoch()
            self.save_state()

    def train_epoch(self) -> float:
        """Finish the epoch in progress, and return the mean loss per token."""
        progress = self.trainer.progress
        seed = hash((self.args.seed, progress.epoch)) % 2**31
        batches = self.train_set.sample_batches(self.preset.max_duration, seed)
        rank_batches = shard_batches(batches, RANK, WORLD_SIZE, seed, skip=progress.batches)
        epoch_loss, epoch_tokens = 0.0, 0.0
        with tqdm(
            desc=f"epoch {progress.epoch}",
            total=round(self.train_set.seconds),
            initial=int(progress.seconds),
            unit=" s of audio",
            leave=False,
            **({"disable": True} if RANK else {}),
        ) as bar:
            for batch in self.load_batches(rank_batches, self.preset.mask_fraction):
                loss = self.trainer.train_step(batch)
                token_count = 0.0 if batch.source.is_padding else float(batch.target_lengths.sum())
                # The signal is reduced too, because all ranks must stop after the same step.
                loss, token_count, should_stop = self.sum_over_ranks(
                    loss, token_count, self.stop_signal
                )
                epoch_loss, epoch_tokens = epoch_loss + loss, epoch_tokens + token_count
                bar.set_postfix_str(f"loss {loss / token_count:.3f}", refresh=False)
                bar.update(int(progress.seconds) - bar.n)
                if progress.step % 10 == 0:
                    rate = self.trainer.learning_rate
                    self.log_scalars(
                        {"train/loss": loss / token_count, "train/learning_rate": rate}
                    )
                if should_stop or time.monotonic() - self.last_save_time >= self.args.save_every:
                    self.save_state()
                if should_stop:
                    log_info(f"stopped in epoch {progress.epoch}, after {progress.batches} batches")
                    # A barrier: if another rank exited first, torchrun would kill rank 0 mid-save.
                    self.sum_over_ranks(0)
                    sys.exit(128 + (self.stop_signal or signal.SIGTERM))
        return epoch_loss / epoch_tokens if epoch_tokens else float("nan")

    @torch.inference_mode()
    def validate_model(self) -> tuple[float, float]:
        """Return the dev loss per token and the greedy dev WER of this epoch's mean weights."""
        batches = self.dev_set.sample_batches(self.preset.max_duration, seed=0)
        totals = torch.zeros(4)
        rank_batches = shard_batches(batches, RANK, WORLD_SIZE)
        for batch in self.load_batches(batch for batch in rank_batches if not batch.is_padding):
            loss, emissions, lengths = self.trainer.compute_loss(self.trainer.epoch_mean, batch)
            utterances = zip(emissions.cpu().numpy(), lengths.tolist(), strict=True)
            counts = count_errors(
                [cut.supervisions[0].text for cut in batch.source.cuts],
                [self.tokenizer.decode(decode_greedy(x[:length])) for x, length in utterances],
            )
            totals += torch.tensor(
                [loss, batch.target_lengths.sum(), counts.errors, counts.reference_length]
            )
        total_loss, token_count, error_count, word_count = self.sum_over_ranks(*totals.tolist())
        return total_loss / token_count, 100 * error_count / word_count

    def load_batches(
        self, rank_batches: Iterable[RankBatch], mask_fraction: float = 0.0
    ) -> Iterator[Batch]:
        on_gpu = self.trainer.device.type == "cuda"
        loader = DataLoader(
            BatchCollator(self.tokenizer, mask_fraction),
            sampler=rank_batches,
            batch_size=None,
            num_workers=4 * on_gpu if self.args.workers is None else self.args.workers,
            pin_memory=on_gpu,
            worker_init_fn=exit_with_parent,
        )
        with block_stop_signals():
            return iter(loader)

    def sum_over_ranks(self, *values: float) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=self.trainer.device)
        if dist.is_initialized():
            dist.all_reduce(sums)
        return sums.tolist()

    def save_state(self) -> None:
        if RANK == 0:
            state = self.trainer.state_dict() | {"sampling": self.sampler_config}
            save_checkpoint(self.args.output / "last.pt", state)
        if self.summary_writer:
            self.summary_writer.flush()
        self.last_save_time = time.monotonic()

    def restore_state(self) -> None:
        path = self.args.output / "last.pt"
        if not path.exists():
            # A run may be killed between its first epoch-1.pt and its first last.pt.
            if any(other.stem != "epoch-1" for other in self.args.output.glob("epoch-*.pt")):
                raise ValueError(f"{path} is missing, and a new run would overwrite the epochs")
            return
        state = load_checkpoint(path)
        expected = self.trainer.checkpoint_header | {"sampling": self.sampler_config}
        for name, value in expected.items():
            if state.get(name) != value:
                raise ValueError(
                    f"{path} is from another run: its {name} differs; use a new output directory"
                )
        self.trainer.load_state_dict(state)
        progress = self.trainer.progress
        log_info(f"resuming in epoch {progress.epoch}, after {progress.batches} batches")

    def log_setup(self) -> None:
        parameter_count = sum(weight.numel() for weight in self.trainer.model.parameters())
        log_info(
            f"{parameter_count / 1e6:.1f} million parameters, {len(self.tokenizer)} tokens, "
            f"{WORLD_SIZE} x {self.trainer.device.type}, {self.trainer.dtype}"
        )
        for name, dataset in ("train", self.train_set), ("dev", self.dev_set):
            log_info(
                f"{name}: {dataset.cut_count:,} utterances, {dataset.seconds / 3600:.2f} hours"
            )
            if dataset.too_short_ids and RANK == 0:
                path = self.args.output / f"too-short-{name}.txt"
                count = len(dataset.too_short_ids)
                log_info(f"skipped {count:,} too short for their text: see {path}")
                write_text(path, "".join(f"{key}\n" for key in dataset.too_short_ids))

    def log_scalars(self, values: dict[str, float]) -> None:
        if self.summary_writer:
            for name, value in values.items():
                self.summary_writer.add_scalar(name, value, self.trainer.progress.step)


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cpu":
        return torch.float32
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float16


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Processes that start in this block, including the fork server, inherit blocked signals.

    Slurm and the terminal signal every process, but the last step still needs its batch.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def exit_with_parent(_worker: int) -> None:
    """torch's workers monitor only the fork server, which in turn waits for them."""

    def wait_for_parent() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def log_info(message: str) -> None:
    if RANK == 0:
        tqdm.write(message, file=sys.stderr)


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        TrainingRun(args, device).train_epochs()
    finally:
        for worker in multiprocessing.active_children():  # They ignore Python's SIGTERM at exit.
            worker.kill()
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    run_script(main)
