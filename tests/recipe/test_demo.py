import re

from subprocess_helpers import RECIPE, parse_wer_table

DEMO = RECIPE / "demo"


def test_demo_training_converges_and_lm_lowers_the_wer(experiment):
    output = experiment.output
    dev_wers = [float(wer) for wer in re.findall(r"greedy dev WER ([\d.]+)", output)]
    assert dev_wers[-1] < dev_wers[0] / 2
    wer = parse_wer_table(output)
    assert wer["torchaudio", "yes"] < min(10, wer["greedy", "no"] / 2)
    assert wer["torchaudio", "yes"] <= wer["torchaudio", "no"] + 1
    assert wer["kaldi-hlg", "yes"] <= wer["kaldi-hlg", "no"] + 1 < wer["greedy", "no"]
    assert "synthetic" in output
    assert "--k2" in output


def test_demo_corpus_is_small_and_has_no_duplicate_sentences():
    assert sum(path.stat().st_size for path in DEMO.rglob("*.*")) <= 3_000_000
    transcripts = [
        line.split(" ", 1)[1]
        for path in DEMO.rglob("*.trans.txt")
        for line in path.read_text().splitlines()
    ]
    extra_sentences = (DEMO / "extra-text.txt").read_text().splitlines()
    assert len(extra_sentences) > len(transcripts)
    assert len({*transcripts, *extra_sentences}) == len(transcripts) + len(extra_sentences)
