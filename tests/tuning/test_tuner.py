from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from fltop import Decoder
from fltop.cli import main
from fltop.evaluation.wer import count_errors, read_references
from fltop.options import read_settings
from fltop.tuning import DevSet, tune
from reference import make_peaked_emissions

TOKENS = ["-", "|", "a", "b"]


def compute_wer(decoder, emissions, references):
    texts = [nbest[0].text for nbest in decoder.decode_batch(emissions)]
    return count_errors(references, texts).percent


@pytest.fixture(scope="module")
def letter_files(data):
    """Tokens, LM and a lexicon of only the LM's words, which is quick to build."""
    lines = (data / "text/train-clean-100.txt").read_text().splitlines()
    words = sorted({word for line in lines for word in line.split()[1:]})
    lexicon = {word: [[*word, "|"]] for word in words}
    return data / "wav2vec2/tokens.txt", data / "lm/3gram-pruned.arpa.gz", lexicon


def test_tune_settings_generalize_to_the_test_set(letter_files, utterances):
    weights = {"lm_weight": 1.0, "word_score": 0.0}
    dev, test = (utterances("wav2vec2", name) for name in ("dev-other", "test-other"))
    tuning = tune(*dev, *letter_files, margin=1, reference_beam=100, **weights)
    assert tuning.difference.high <= 1 and tuning.settings["beam_size"] < 20
    decoder = Decoder(*letter_files, **tuning.settings)
    assert compute_wer(decoder, *dev) == tuning.selected.wer
    unpruned_wer = compute_wer(decoder.with_options(**tuning.reference.options), *test)
    assert compute_wer(decoder, *test) < unpruned_wer + 1


def test_tune_improves_a_noisy_model_with_twenty_utterances(letter_files, utterances):
    emissions, references = utterances("wav2vec2", "dev-other")
    rng = np.random.default_rng(0)
    noisy = [0.35 * np.maximum(x, -14) + rng.normal(0, 2, x.shape) for x in emissions[:40]]
    tuning = tune(
        noisy[:20], references[:20], *letter_files, reference_beam=20, top_n=8, beam_size=20
    )
    held_out = noisy[20:], references[20:40]
    decoder = Decoder(*letter_files, beam_size=20)
    tuned_wer = compute_wer(decoder.with_options(**tuning.settings), *held_out)
    assert tuned_wer < compute_wer(decoder, *held_out)
    assert tuning.settings["top_n"] == 8 and tuning.reference.wer > 50


def test_tune_skips_the_weights_for_word_pieces_without_an_lm(data, utterances):
    dev = utterances("parakeet", "dev-other")
    tuning = tune(*dev, data / "parakeet/tokens.txt", margin=1, reference_beam=10)
    assert tuning.weights is None and "lm_weight" not in tuning.settings
    assert tuning.selected.wer == tuning.reference.wer


def make_unlikely_token_case():
    """Return arguments of `tune` where the only word needs a token at relative probability 2e-4."""
    emissions = make_peaked_emissions(TOKENS, "a a |", 1 - 1e-8)
    emissions[1, 3] = np.log(2e-4)
    return [emissions] * 3, ["ab"] * 3, TOKENS, None, {"ab": [["a", "b", "|"]]}


def test_tune_widens_the_search_if_strict_pruning_drops_words():
    tuning = tune(*make_unlikely_token_case(), strict_pruning=True)
    assert tuning.settings["relative_threshold"] == 1e-4 and tuning.selected.wer == 0


def test_run_trial_does_not_warn_about_empty_results(caplog):
    emissions, references, *files = make_unlikely_token_case()
    decoder, dev = Decoder(*files, strict_pruning=True), DevSet(emissions, references)
    dev.check_decodable(decoder)
    assert dev.run_trial(decoder, {}).wer == 100 and not caplog.text
    assert decoder.decode(emissions[0])[0].text == "" and "is empty" in caplog.text


def test_tune_narrows_the_search_only_with_enough_words():
    emissions = np.random.default_rng(0).normal(0, 1, (40, 4))
    text = Decoder(TOKENS).decode(emissions)[0].text
    small_set, large_set = (
        tune([emissions] * n, [text] * n, TOKENS, margin=1).settings for n in (5, 200)
    )
    assert small_set["relative_threshold"] == 0.001 and small_set["beam_size"] == 50
    assert (
        large_set["beam_threshold"] < small_set["beam_threshold"]
        or large_set["top_n"] < small_set["top_n"]
    )


def test_format_report_warns_about_a_single_utterance_and_wrong_references():
    emissions = np.random.default_rng(0).normal(0, 1, (9000, 4))
    tuning = tune([emissions], [Decoder(TOKENS).decode(emissions)[0].text], TOKENS, margin=1)
    assert tuning.settings["beam_size"] == 50 and "need 20 utterances" in tuning.format_report()
    assert "unreliable" in tune([emissions[:99]], ["other words"], TOKENS).format_report()


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    emissions = make_unlikely_token_case()[0][0]
    np.savez("dev.npz", one=emissions, two=emissions)
    np.savez("nan.npz", one=emissions, two=emissions * np.nan)
    Path("tokens.txt").write_text("\n".join(TOKENS))
    Path("lexicon.txt").write_text("ab a b |\n")
    Path("text").write_text("one AB\ntwo AB\n")
    Path("blank").write_text("one\ntwo\n")

    def run_main(arguments):
        subcommand, *flags = arguments.split()
        files = ["--tokens", "tokens.txt", "--lexicon", "lexicon.txt", "--text", "text"]
        files += ["--strict-pruning"]
        return main([subcommand, *files, *flags]), *capsys.readouterr()

    return run_main


def test_tune_command_writes_plots_and_settings_that_decode_reads(run_cli):
    status, out, _ = run_cli("tune dev.npz --out new/directory --sil-score 0.5")
    assert status == 0 and "+0.00 [+0.00, +0.00]" in out
    assert read_settings("new/directory/settings.json")["sil_score"] == 0.5
    assert all(imread(f"new/directory/{name}.png").std() for name in ("weights", "speed"))
    assert "%WER 100" in run_cli("decode dev.npz")[2]
    assert "%WER 0.00" in run_cli("decode dev.npz --settings new/directory/settings.json")[2]

    assert "--overwrite" in run_cli("tune dev.npz --out new/directory")[2]
    out = run_cli("tune dev.npz --out new/directory --overwrite --word-score 0 --top-n 1")[1]
    assert "cost more than the margin" in out and not Path("new/directory/weights.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nan.npz", "two: the emissions hold NaN"),
        ("dev.npz --text blank", "no words"),
        ("dev.npz --margin -1", "margin must be"),
        ("dev.npz --out text", "text"),
    ],
)
def test_tune_command_reports_an_error_in_one_line(run_cli, arguments, message):
    status, out, err = run_cli(f"tune --out out {arguments}")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_tune_uses_the_cer_for_chinese(data):
    directory = data / "chinese-ocr"
    texts = read_references(directory / "dev.txt")
    with np.load(directory / "dev.npz") as archive:
        emissions = [archive[key] for key in texts]
    files = directory / "tokens.json", directory / "words-1gram.arpa.gz"
    fixed = {"top_n": 8, "relative_threshold": 0.001, "word_score": 0, "unk_score": -0.3}
    tuning = tune(emissions, list(texts.values()), *files, reference_beam=3, **fixed)
    assert tuning.selected.word_counts.sum() == len("".join(texts.values()))
    assert tuning.selected.wer < 5.2 and tuning.settings["lm_weight"] < 1  # 5.55 without an LM.
    assert "CER" in tuning.format_report() and "WER" not in tuning.format_report()


def test_tune_ignores_punctuation_that_the_tokens_lack(data, utterances):
    emissions, references = (values[:30] for values in utterances("parakeet", "dev-other"))
    punctuated = [text.replace(" AND ", ", AND ").capitalize() + "." for text in references]
    files = data / "parakeet/tokens.txt", data / "lm/small.arpa"
    expected, actual = (
        tune(emissions, texts, *files, reference_beam=3, top_n=8, relative_threshold=0.001)
        for texts in (references, punctuated)
    )
    assert actual.settings == expected.settings and actual.selected.wer == expected.selected.wer
    assert actual.settings["lm_weight"] < 1 and "unk_score" in actual.settings
    assert "best tried" in actual.format_report()
