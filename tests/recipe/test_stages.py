"""run.sh from audio to results: training on demo speech, and a pretrained model on LibriSpeech."""

import ast
import json
import re
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fltop.evaluation.wer import read_references
from subprocess_helpers import (
    RECIPE,
    make_real_audio_options,
    make_recipe_command,
    parse_completed_steps,
    parse_wer_table,
    run_command,
)


def test_model_has_the_recommended_vocabulary_size(experiment):
    size = int((experiment.data / "vocab_size_bpe" / "size").read_text())
    assert len(torch.load(experiment.exp / "model" / "model.pt")["tokens"]) == size
    assert "train: 1,680 utterances" in experiment.output  # 560, at three speeds.


def test_model_is_the_mean_of_its_last_epoch_checkpoints(experiment, rerun_command, tmp_path):
    run_command(*rerun_command, "--stage", 6, "--stop-stage", 6, "--avg", 2)
    exp = tmp_path / experiment.exp.relative_to(experiment.work_dir.parent)
    first, second, mean = (
        torch.load(exp / name)["weights"]["output.weight"]
        for name in ("train/epoch-4.pt", "train/epoch-5.pt", "model/model.pt")
    )
    assert not torch.allclose(first, second)
    torch.testing.assert_close(mean, (first + second) / 2)


def test_tensorboard_records_a_decreasing_dev_loss(experiment):
    events = EventAccumulator(str(experiment.exp / "train" / "tensorboard")).Reload()
    dev_losses = [event.value for event in events.Scalars("dev/loss")]
    assert len(dev_losses) == 5
    assert dev_losses[-1] < dev_losses[1] < dev_losses[0]
    assert events.Scalars("train/loss")


def test_fltop_decode_reproduces_the_wer_from_the_saved_emissions(experiment):
    (lang,) = experiment.data.glob("lang_*")
    output = run_command(
        *(sys.executable, "-m", "fltop", "decode", experiment.exp / "emissions/test-demo/0001.npz"),
        *("--tokens", lang / "tokens.txt", "--lexicon", lang / "lexicon.txt"),
        *("--lm", experiment.data / "lm/4-gram.arpa"),
        *("--settings", experiment.exp / "tune/settings.json"),
        *("--text", experiment.data / "manifests/test-demo/text"),
    )
    assert f"%WER {parse_wer_table(experiment.output)['torchaudio', 'yes']:.2f} " in output


def test_changed_option_reruns_only_the_affected_steps(experiment, rerun_command):
    assert parse_completed_steps(run_command(*rerun_command, "--nj", 3)) == []
    rerun_steps = parse_completed_steps(run_command(*rerun_command, "--top-n", 2))
    assert rerun_steps == [
        "decode/torchaudio-fltop",
        "decode/kaldi-hlg-fltop",
        f"{experiment.exp.name}/results",
    ]


def test_baseline_is_the_unpruned_search_without_flashlight(rerun_command, without_flashlight):
    output = run_command(*rerun_command, "--stage", 9, env=without_flashlight)
    wer = parse_wer_table(output)
    assert ("torchaudio", "no") not in wer and "install_peers.sh" in output
    assert wer["torchaudio (fltop's search, unpruned)", "no"] <= wer["torchaudio", "yes"] + 5


@pytest.fixture(scope="module")
def pretrained(data, k2_python, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("pre trained")
    corpus = work_dir / "corpus"
    for subset, speakers in ("dev-clean", 1), ("dev-other", 1), ("test-clean", 5):
        (corpus / subset).mkdir(parents=True)
        for speaker in sorted((data / "LibriSpeech" / subset).iterdir())[:speakers]:
            (corpus / subset / speaker.name).symlink_to(speaker)
    (work_dir / "settings.json").write_text('{"version": 1, "lm_weight": 0.3, "word_score": 1}')
    command = make_recipe_command(
        work_dir, *make_real_audio_options(data), "--corpus-dir", corpus, "--nj", 1
    )
    command += ("--pretrained", "facebook/wav2vec2-base-960h", "--k2-python", k2_python)
    arpa_with_crlf = (data / "lm/small.arpa").read_text().replace("\t", "  ").replace("\n", "\r\n")
    (work_dir / "lm.arpa").write_bytes(arpa_with_crlf.encode("utf-8-sig"))
    command += ("--lm", work_dir / "lm.arpa", "--words", data / "parakeet/lexicon.txt")
    command += ("--settings", work_dir / "settings.json")
    command += ("--graph-lm", data / "lm/3gram-pruned.arpa.gz")
    return work_dir, run_command(*command)


def test_pretrained_model_skips_training_and_every_method_has_a_low_wer(pretrained):
    work_dir, output = pretrained
    assert not (work_dir / "data/mini/fbank").exists()
    wer = parse_wer_table(output)
    for method in "torchaudio", "k2-ctc", "k2-hlg":
        assert wer[method, "yes"] <= wer[method, "no"] + 1
    assert wer["k2-ctc", "no"] == wer["k2-ctc", "yes"] == wer["greedy", "no"] < 6
    assert max(wer.values()) < 10


def test_results_are_written_in_icefalls_formats(pretrained):
    work_dir, output = pretrained
    results, wer = work_dir / "exp/mini/wav2vec2-base-960h/results", parse_wer_table(output)
    summary = (results / "wer-summary-test-clean.txt").read_text().splitlines()
    assert summary[0] == "settings\tWER"
    assert [float(line.split("\t")[1]) for line in summary[1:]] == sorted(wer.values())
    errs = (results / "errs-test-clean-k2-hlg-fltop.txt").read_text()
    assert errs.startswith(f"%WER = {wer['k2-hlg', 'yes']:.2f}\n")
    recogs = (results / "recogs-test-clean-greedy-stock.txt").read_text()
    references = {
        k: " ".join(ast.literal_eval(v)) for k, v in re.findall(r"(.*):\tref=(.*)", recogs)
    }
    assert references == read_references(work_dir / "data/mini/manifests/test-clean/text")


@pytest.mark.parametrize("variant", ["fltop", pytest.param("stock", marks=pytest.mark.gpu)])
def test_cuctc_agrees_with_greedy_decoding(pretrained, tmp_path, variant):
    exp = pretrained[0] / "exp/mini/wav2vec2-base-960h"
    run_command(
        *(RECIPE / "decode.py", tmp_path, exp / "emissions/test-clean/0001.npz", "--every", 2),
        *("--method", "cuctc", "--variant", variant),
        *("--lang-dir", pretrained[0] / "data/mini/lang_wav2vec2-base-960h"),
    )
    actual, expected = (
        json.loads((directory / "test-clean/0001.json").read_text())["texts"]
        for directory in (tmp_path, exp / "decode/greedy-stock")
    )
    assert len(actual) == (len(expected) + 1) // 2
    assert sum(text != expected[key] for key, text in actual.items()) <= 1
