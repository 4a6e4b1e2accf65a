import re

import pytest

from subprocess_helpers import ROOT, make_recipe_command, run_command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--stagee 3", "unknown option '--stagee'"),
        ("--root /", "unknown option '--root'"),
        ("--stage", "--stage needs a value"),
        ("--lm --stage 3", "--lm needs a value"),
        ("--stage 5 --stop-stage 4", "no stage from 5 to 4"),
        ("--nj 0", "--nj must be a positive integer"),
        ("--epochs=a[$(exit)]", "--epochs must be a positive integer"),
        ("--learning-rate 0.0", "--learning-rate must be a positive number"),
        ("--relative-threshold 7", "--relative-threshold must be in [0, 1)"),
        ("--corpus 360", "--corpus must be demo, mini, 100 or 960"),
        ("--corpus-dir nowhere", "there is no directory 'nowhere'"),
        ("--corpus 100 --corpus-dir .", "has no train-clean-100"),
        ("--lm nothing.arpa", "there is no file 'nothing.arpa'"),
        (f"--settings {ROOT / 'setup.cfg'}", "is not a valid settings file"),
        ("--decoding-method greedy,beam", "not 'beam'"),
        ("--decoding-method k2-hlg", "needs --k2"),
        ("--k2-python false", "needs fltop k2 kaldilm"),
        ("--nodes 2", "need --slurm"),
        ("--stage 6 --vocab-size 50", "is missing; run the stage that makes it"),
    ],
)
def test_run_sh_reports_an_invalid_option_before_running_a_job(tmp_path, options, message):
    assert message in run_command(
        *make_recipe_command(tmp_path, *options.split()), expect_success=False, cwd=tmp_path
    )
    assert not list(tmp_path.rglob("*.log"))


def test_manual_uses_only_options_that_help_lists():
    declared = set(
        re.findall(r"^  (--[\w-]+)", run_command(ROOT / "run.sh", "--help"), re.MULTILINE)
    )
    pages = ROOT / "README.md", ROOT / "recipes/librispeech/RESULTS.md", *ROOT.glob("docs/*.md")
    text = "".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.sub(r'".*?"', "", "".join(re.findall(r"\./run\.sh .*\n", text)))
    assert (
        {"--corpus", "--slurm"} <= set(re.findall(r"--[\w-]+", commands)) <= declared | {"--help"}
    )
