import contextlib
import dataclasses
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet
from sentencepiece import SentencePieceProcessor

from batches import BatchCollator, CutDataset, shard_batches
from checkpoint import load_checkpoint, load_model
from model import ConformerCtc, ModelConfig, compute_subsampled_length
from presets import PRESETS
from subprocess_helpers import RECIPE, run_command, start_process, wait_until
from trainer import Trainer

STORED = Path(__file__).with_name("stored")
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
GLOO_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def inputs(experiment, tmp_path_factory):
    """train.py's inputs, in which one cut has too few frames for its text."""
    directory = tmp_path_factory.mktemp("cuts")
    shutil.copy(experiment.data / "fbank/train/0001.lca", directory)
    cuts = list(CutSet.from_file(experiment.data / "fbank/train/0001.jsonl"))[:150]
    cuts[7].supervisions[0].text *= 9
    CutSet.from_cuts(cuts).to_file(directory / "0001.jsonl")
    (bpe_model,) = experiment.data.glob("bpe_*/bpe.model")
    tokenizer = SentencePieceProcessor(model_proto=bpe_model.read_bytes())
    options = "--train", directory, "--dev", experiment.data / "fbank/dev"
    return SimpleNamespace(
        options=(*options, "--bpe-model", bpe_model, "--preset", "tiny"),
        too_short_id=cuts[7].id,
        tokenizer=tokenizer,
        dataset=CutDataset(directory, tokenizer),
    )


def make_train_command(inputs, directory, *options):
    return RECIPE / "train.py", directory, *inputs.options, *options


def load_state(directory):
    return load_checkpoint(directory / "last.pt")


def load_progress(directory):
    return load_state(directory)["progress"] if (directory / "last.pt").exists() else {"step": 0}


def test_killed_run_resumes_mid_epoch_and_matches_an_uninterrupted_run(inputs, tmp_path):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    assert "skipped 1 too short" in run_command(
        *make_train_command(inputs, uninterrupted, "--epochs", 2)
    )
    assert (uninterrupted / "too-short-train.txt").read_text().split() == [inputs.too_short_id]

    process = start_process(*make_train_command(inputs, resumed, "--epochs", 2, "--save-every", 0))
    wait_until(lambda: load_progress(resumed)["step"] >= 3, process)
    process.kill()
    process.communicate()
    output = run_command(*make_train_command(inputs, resumed, "--epochs", 2, "--workers", 1))
    assert re.search(r"resuming in epoch \d, after [1-9]\d* batches", output)
    for part in "weights", "epoch_mean":
        torch.testing.assert_close(
            load_state(resumed)[part], load_state(uninterrupted)[part], rtol=0, atol=0
        )

    output = run_command(
        *make_train_command(inputs, resumed, "--epochs", 3, "--max-duration", 40),
        expect_success=False,
    )
    assert "is from another run" in output
    (resumed / "last.pt").unlink()
    assert "would overwrite" in run_command(
        *make_train_command(inputs, resumed, "--epochs", 3), expect_success=False
    )


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signal_while_waiting_for_a_batch_leaves_no_process(inputs, tmp_path, signum):
    """Slurm and the terminal signal the whole group. The kernel kills only the largest process."""
    command = make_train_command(
        inputs, tmp_path, "--epochs", 99, "--workers", 1, "--save-every", 0
    )
    process = start_process(*command, start_new_session=True)
    try:
        wait_until(lambda: load_progress(tmp_path)["step"] >= 1, process)
        workers = [pid for child in list_children(process.pid) for pid in list_children(child)]
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2)  # Let training consume the prefetched batches.
        (os.kill if signum == signal.SIGKILL else os.killpg)(process.pid, signum)
        time.sleep(6 * (signum == signal.SIGTERM))  # The loader polls its workers every 5 s.
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        output = process.communicate(timeout=60)[0]  # It ends when no process holds the pipe.
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert workers
    if signum != signal.SIGKILL:
        assert process.returncode == 128 + signum, output
        assert f"after {load_progress(tmp_path)['batches']} batches" in output
        assert "Traceback" not in output


def list_children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def test_loader_error_fails_the_run(inputs, tmp_path):
    shutil.copy(inputs.dataset.shards[0], tmp_path)
    command = make_train_command(
        inputs, tmp_path / "out", "--epochs", 1, "--workers", 1, "--train", tmp_path
    )
    assert f"{tmp_path}/0001.lca is missing or damaged" in run_command(
        *command, expect_success=False
    )


def test_two_nodes_train_on_an_odd_number_of_batches_and_stop_together(inputs, tmp_path):
    def count_batches(seed):
        return len(list(inputs.dataset.sample_batches(30, hash((seed, 1)) % 2**31)))

    seed = next(seed for seed in range(99) if count_batches(seed) % 2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    rendezvous = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = make_train_command(
        inputs, tmp_path, "--epochs", 99, "--seed", seed, "--save-every", 9999
    )
    nodes = [
        start_process(
            *TORCHRUN,
            *rendezvous,
            f"--node-rank={rank}",
            *command,
            env=os.environ | GLOO_ENVIRONMENT,
        )
        for rank in range(2)
    ]
    try:
        wait_until(lambda: load_progress(tmp_path)["step"], nodes[0])
        first_epoch = load_progress(tmp_path)
    finally:
        nodes[1].send_signal(signal.SIGTERM)  # Rank 1, which does not save.
    output = nodes[0].communicate()[0]
    nodes[1].communicate()
    assert "2 x cpu" in output
    assert first_epoch["step"] == (count_batches(seed) + 1) // 2
    assert f"stopped in epoch 2, after {load_progress(tmp_path)['batches']} batches" in output


def test_training_resumes_with_more_epochs_and_processes(rerun_command):
    command = *rerun_command, "--stage", 6, "--stop-stage", 6, "--world-size", 2, "--epochs", 6
    output = run_command(*command, env=os.environ | GLOO_ENVIRONMENT)
    assert "2 x cpu" in output
    assert "resuming in epoch 6, after 0 batches" in output
    assert "epoch 6/6" in output


@given(st.integers(0, 30), st.integers(1, 5), st.integers(0, 30))
def test_shard_batches_yields_each_batch_once_and_equal_steps_per_rank(count, world_size, skip):
    batches = [[SimpleNamespace(duration=1, index=index)] for index in range(count)]
    batches_by_rank = [
        list(shard_batches(batches, rank, world_size, skip=skip)) for rank in range(world_size)
    ]
    steps = list(zip(*batches_by_rank, strict=True))
    indices = [batch.cuts[0].index for step in steps for batch in step if not batch.is_padding]
    assert indices == list(range(skip, count))
    assert sum(step[0].step_batch_count for step in steps) == len(indices)


def make_trainer_and_batch(inputs, dtype=torch.float32):
    torch.manual_seed(0)
    preset = dataclasses.replace(PRESETS["tiny"], warmup_steps=5)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trainer = Trainer(preset, ["token"] * len(inputs.tokenizer), device, dtype)
    rank_batch = next(shard_batches(inputs.dataset.sample_batches(5, 0), 0, 1))
    return trainer, BatchCollator(inputs.tokenizer)[rank_batch]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_train_step_lowers_the_loss_in_each_precision(inputs, dtype):
    trainer, batch = make_trainer_and_batch(inputs, dtype)
    losses = [trainer.train_step(batch) for _ in range(10)]
    assert losses[-1] < 0.8 * losses[0]


def test_train_step_has_zero_gradient_for_a_padding_batch(inputs):
    trainer, batch = make_trainer_and_batch(inputs)
    trainer.train_step(batch._replace(source=batch.source._replace(is_padding=True)))
    assert not any(weight.grad.any() for weight in trainer.model.parameters())


def test_train_step_raises_on_divergence_before_updating_the_weights(inputs):
    trainer, batch = make_trainer_and_batch(inputs)
    with pytest.raises(ValueError, match="diverged at step 1"):
        trainer.train_step(batch._replace(features=batch.features * torch.inf))
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.parametrize("name", PRESETS)
def test_model_output_has_the_subsampled_length_for_every_preset(name):
    lengths = torch.tensor([37, 10])
    with torch.inference_mode():
        emissions, frames = ConformerCtc(PRESETS[name].model, 30)(torch.randn(2, 37, 80), lengths)
    assert emissions.shape == (2, compute_subsampled_length(37), 30)
    assert frames.tolist() == [8, 1]


def test_format_1_checkpoint_gives_the_stored_emissions_and_resumes():
    stored = load_checkpoint(STORED / "format-1.pt")
    features, lengths = torch.linspace(-2, 2, 1600).sin().view(1, 20, 80), torch.tensor([20])
    emissions, _ = load_model(STORED / "format-1.pt")(features, lengths)
    torch.testing.assert_close(emissions, torch.load(STORED / "format-1-emissions.pt"))

    preset = dataclasses.replace(PRESETS["tiny"], model=ModelConfig(**stored["config"]))
    trainer = Trainer(preset, stored["tokens"], torch.device("cpu"), torch.float32)
    trainer.load_state_dict(stored)
    torch.testing.assert_close(
        trainer.state_dict()["optimiser"]["state"], stored["optimiser"]["state"]
    )
    assert trainer.progress.step == 2


class CodeExecutingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_checkpoint_rejects_invalid_files_without_executing_code(tmp_path):
    path = tmp_path / "model.pt"
    for contents, message in [
        ({"format": 1, "weights": CodeExecutingPayload(tmp_path / "ran")}, "more than plain data"),
        ({"format": 2}, "has format 2"),
        ({"model": {}}, "not a checkpoint of this recipe"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            load_checkpoint(path)
    assert not (tmp_path / "ran").exists()
    for size in 0, 100, 5000:
        path.write_bytes((STORED / "format-1.pt").read_bytes()[:size])
        with pytest.raises(ValueError, match="damaged"):
            load_checkpoint(path)
