"""`fltop vocab-size`, as users call it."""

import json
import subprocess
import sys

import pytest
import sentencepiece

from fltop.calculus import recommend
from fltop.cli import main


@pytest.fixture
def manifest(tmp_path, timed_utterances):
    path = tmp_path / "supervisions.jsonl"
    path.write_text(
        "".join(json.dumps(utterance._asdict()) + "\n" for utterance in timed_utterances)
    )
    return path


@pytest.fixture
def run_vocab_size(capsys):
    def run_command(*arguments, status=0):
        assert main(["vocab-size", *map(str, arguments)]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run_command


def test_vocab_size_recommends_about_70_for_train_clean_100_with_or_without_repeats(
    run_vocab_size, train_clean_100
):
    original, tripled = (
        json.loads(run_vocab_size(*[train_clean_100] * n, "--json")) for n in (1, 3)
    )
    assert (original["basis"], original["measured_minimum"]) == ("stationary point", 71)
    assert original["band"][0] < original["recommended"] < 75
    assert original["corpus"]["distinct_words"] == 33_798
    assert original["other_scaling"]["recommended"] > 1000
    assert original["warnings"] == []
    assert (tripled["recommended"], tripled["curve"]) == (
        original["recommended"],
        original["curve"],
    )


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_lang_dir_gets_the_measured_model_and_its_tokens(
    run_vocab_size, manifest, tmp_path, timed_utterances, reference, model_type
):
    lang = tmp_path / "data" / "lang"
    options = ["--model-type", model_type, "--max-size=600", "--frame-rate=10", "--json"]
    result = json.loads(run_vocab_size(manifest, *options, "--lang-dir", lang))
    size, curve = result["recommended"], result["curve"]
    model = sentencepiece.SentencePieceProcessor(str(lang / "bpe.model"))
    i = curve["size"].index(size)
    texts = [text for text, _ in timed_utterances]
    assert reference.compute_delta_and_theta(model, texts) == (curve["delta"][i], curve["theta"][i])
    assert (
        reference.compute_unalignable_fraction(model, timed_utterances, 10)
        == curve["unalignable"][i]
        <= 0.001
    )
    assert curve["unalignable"][curve["size"].index(result["measured_minimum"])] > 0.001

    symbols = ["<blk>", "<sos/eos>", "<unk>", *map(model.id_to_piece, range(3, size)), "#0", "#1"]
    table = (lang / "tokens.txt").read_text(encoding="utf-8")
    assert table.splitlines() == [f"{symbol} {i}" for i, symbol in enumerate(symbols)]


def test_lang_dir_keeps_an_existing_model_without_overwrite(run_vocab_size, manifest, tmp_path):
    (tmp_path / "bpe.model").write_text("existing")
    assert "--overwrite" in run_vocab_size(manifest, "--lang-dir", tmp_path, status=1)
    assert (tmp_path / "bpe.model").read_text() == "existing"
    run_vocab_size(manifest, "--lang-dir", tmp_path, "--overwrite")
    assert sentencepiece.SentencePieceProcessor(str(tmp_path / "bpe.model")).unk_id() == 2


def test_report_is_short_and_ends_with_the_recommendation(run_vocab_size, manifest):
    text = run_vocab_size(manifest, "--frame-rate=10")
    lines = text.splitlines()
    assert len(lines) < 25
    assert lines[-1].startswith(f"Recommended: {recommend(manifest, frame_rate=10).size} (")
    assert "unalignable" in text
    for paper_term in "paper", "n*", "delta", "theta", "stationary", "R2", "band":
        assert paper_term not in text


def test_details_add_the_other_scaling_and_keep_the_recommendation(run_vocab_size, manifest):
    summary, details = (
        run_vocab_size(manifest, *flag).splitlines() for flag in ([], ["--details"])
    )
    result = json.loads(run_vocab_size(manifest, "--json", "--details"))
    assert set(summary) < set(details)
    assert details[-1] == summary[-1]
    rows = [line.split()[:3] for line in details]
    assert ["scaling", "paper1", "paper2"] in rows
    sizes = result["recommended"], result["other_scaling"]["recommended"]
    assert ["result", *map(str, sizes)] in rows


def test_report_identifies_a_minimum_at_the_edge_of_the_range(run_vocab_size, manifest):
    assert "an edge of the range, not an optimum" in run_vocab_size(manifest, "--weights", 1, 0, 0)


def test_plot_labels_match_the_json_result(run_vocab_size, manifest, tmp_path):
    result = json.loads(
        run_vocab_size(manifest, "--frame-rate=10", "--json", "--plot", tmp_path / "a.svg")
    )
    svg = (tmp_path / "a.svg").read_text(encoding="utf-8")
    for label in (
        "measured; cannot align",
        "poly-exp fit",
        "cost within 2%, {}-{}".format(*result["band"]),
        f"fitted minimum, {result['stationary_point']:.1f}",
        f"recommended, {result['recommended']}",
    ):
        assert label in svg


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights 0 0 0", "weights must be"),
        ("--weights 1 -1 1", "weights must be"),
        ("--weights 1 nan 1", "weights must be"),
        ("--frame-rate 0.04", "frames per second"),
        ("--frame-rate 1", "no size up to"),
        ("--frame-rate 25 --format text", "needs durations"),
        ("--character-coverage 0.5", "coverage must be"),
        ("--model-type unigram --jobs 0", "jobs must be"),
        ("--plot a.docx", "must end in"),
        ("--plot nowhere/a.png", "no directory"),
    ],
)
def test_invalid_option_prints_a_one_line_error(run_vocab_size, manifest, options, message):
    [line] = run_vocab_size(manifest, *options.split(), status=1).splitlines()
    assert message in line


@pytest.mark.parametrize("module", ["scipy", "sentencepiece", "matplotlib"])
def test_missing_dependency_is_named_in_the_error(manifest, tmp_path, module):
    code = f"import sys, fltop.cli; sys.modules[{module!r}] = None; sys.exit(fltop.cli.main())"
    arguments = ["vocab-size", manifest, "--plot", tmp_path / "a.png"]
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr == (
        f"fltop vocab-size: error: {module} is missing; it comes with the calculus extra\n"
    )
