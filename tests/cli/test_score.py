import json
from pathlib import Path

import numpy as np
import pytest

from fltop.cli import main
from fltop.evaluation.wer import read_references
from fltop.tuning import compute_paired_interval, count_errors_per_utterance


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ref").write_bytes(b"\xef\xbb\xbfa\tThe cat sat.\r\n\r\nb go home\r\nc unscored\r\nd\r\n")
    Path("hyp").write_text("b home\na the bat sat\nd\n")

    def run_score(*arguments):
        capsys.readouterr()
        return main(["score", *map(str, arguments)]), *capsys.readouterr()

    return run_score


def test_score_prints_rates_confusions_and_alignments(score):
    assert score("ref", "hyp", "--normalize", "--align")[1].splitlines() == [
        "%WER 40.00 [ 2 / 5, 0 ins, 1 del, 1 sub ]",
        "%CER 22.22 [ 4 / 18, 0 ins, 3 del, 1 sub ]",
        "hyp: 3 utterances; 1 references have no hypothesis",
        "Most frequent errors (reference->hypothesis):",
        "      1 (go->*)",
        "      1 (cat->bat)",
        "b (go->*) home",
        "a the (cat->bat) sat",
    ]


@pytest.mark.parametrize(
    ("flags", "wer"), [("", 60), ("--normalize", 40), ("--keep-case", 80)], ids=str
)
def test_score_json_reflects_the_normalization_flags(score, flags, wer):
    actual = json.loads(score("ref", "hyp", "--json", "--confusions", 1, *flags.split())[1])
    assert (actual["wer"], actual["words"], actual["utterances"], actual["missing"]) == (
        wer,
        5,
        3,
        1,
    )
    assert actual["confusions"] == [{"reference": "go", "hypothesis": "", "count": 1}]


def test_score_compares_two_systems_on_their_common_utterances(score):
    Path("other").write_text("b go home\nc x\n")
    actual = json.loads(score("ref", "hyp", "other", "--json")[1])
    assert actual["difference"] == {"utterances": 1, "value": -50, "low": -50, "high": -50}
    assert "needs 20 utterances" in score("ref", "hyp", "other")[1]
    Path("other").write_text("c x\n")
    assert json.loads(score("ref", "hyp", "other", "--json")[1])["difference"] is None


def test_score_matches_the_wer_of_decode_and_the_interval_of_tune(score, data, capsys):
    model, text = data / "parakeet", data / "text/test-other.txt"
    decode = ["decode", str(model / "test-other.npz"), "--text", str(text)]
    main([*decode, "-o", "worse", "--lm", str(data / "lm/small.arpa"), "--lm-weight", "4"])
    main([*decode, "-o", "plain"])
    line = capsys.readouterr().out.splitlines()[-1]
    report = score(text, "plain", "worse")[1]
    assert report.startswith(line) and report.endswith("plain is better.\n")

    references, keys = read_references(text), sorted(read_references("plain"))
    reference_texts = [references[key] for key in keys]
    errors = [
        count_errors_per_utterance(reference_texts, [*map(read_references(name).get, keys)])
        for name in ("worse", "plain")
    ]
    assert (
        str(
            compute_paired_interval(
                *errors, np.array([len(reference.split()) for reference in reference_texts])
            )
        )
        in report
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "bad contains no"),
        (b"the cat sat\n", "ref lacks 1 of the utterances of bad, such as 'the'"),
        (b"a one\na two\n", "bad, line 2"),
        (b"a caf\xe9\n", "bad is not UTF-8"),
        (b"d word\n", "ref: the references contain no words"),
    ],
)
def test_score_names_the_invalid_file(score, text, message):
    Path("bad").write_bytes(text)
    status, out, err = score("ref", "hyp", "bad")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


@pytest.mark.parametrize(
    ("reference", "hypothesis", "flags"),
    [
        ("the cat sat (spk-1)\n", "the cat sit (spk-1)\n", ""),
        (";; note\r\nthe cat(one)\r\nthe\t(two) \r\n", "two the\none the bat\n", ""),
        ("u1 the cat (laughs)\n", "u1 the bat (laughs)\n", ""),
        ("talk THE CAT SAT\n", "talk the cat sit\n", ""),
        ("talk the cat sat\n", "talk the cat sit\n", "--format kaldi"),
        ("the cat sat\n\n\n", "a cat sat", "--format lines"),
        ("the cat\nthe\n", "the cat\n\n", ""),
    ],
)
def test_score_reads_each_transcript_format(score, reference, hypothesis, flags):
    Path("ref").write_text(reference)
    Path("hyp").write_text(hypothesis)
    assert score("ref", "hyp", *flags.split())[1].startswith("%WER 33.33 [ 1 / 3,")


CAPITALIZED_SENTENCES = "".join(
    f"{subject} said that we were here and they were there\n"
    for subject in ("We", "They", "She", "He", "You", "That", "It", "Nobody", "Ada", "Mother")
)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "message"),
    [
        ("the cat sat\n", "the cat sit\n", "--format lines"),
        ("今天很好\n", "今天很坏\n", "--format lines"),
        (CAPITALIZED_SENTENCES, CAPITALIZED_SENTENCES.replace("here", "hear"), "--format lines"),
        ("the cat\nthe dog\n", "the cat\n", "ref has 2, hyp has 1"),
        ("a (u1)\nb (u2)\nc\n", "a (u1)\n", "ref, line 3: a line of a trn file"),
        ("{ a / the } cat (u1)\n", "a cat (u1)\n", "trn alternatives"),
    ],
)
def test_score_rejects_ambiguous_transcripts(score, reference, hypothesis, message):
    Path("ref").write_text(reference, "utf-8")
    Path("hyp").write_text(hypothesis, "utf-8")
    status, out, err = score("ref", "hyp")
    assert (status, out) == (1, "") and message in err


def test_score_mode_decides_about_missing_hypotheses(score):
    for mode, expected in ("present", (3, 5, 1)), ("all", (4, 6, 1)):
        actual = json.loads(score("ref", "hyp", "--json", "--mode", mode)[1])
        assert (actual["errors"], actual["words"], actual["missing"]) == expected
    status, out, err = score("ref", "hyp", "--mode", "strict")
    assert (status, out) == (1, "") and "lacks 1 of the 4 utterances of ref, such as 'c'" in err
    assert score("ref", "ref", "--mode", "strict")[0] == 0
