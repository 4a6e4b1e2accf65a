"""The examples in the docstrings and in the manual run, and print exactly the output shown.

A `python` block must print the `text` block that directly follows it, or nothing if there is none.
The `$ fltop` commands of a `console` block must print its other lines. Blocks in other languages
are not run; `py` marks a Python fragment that needs another toolkit's objects.
"""

import doctest
import functools
import importlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers.trainer_pt_utils

import fltop
from fltop.cli import main
from fltop.decoder import decoder as decoder_module
from fltop.evaluation.wer import count_errors
from fltop.pruning import masking
from graphs import run_local_script

ROOT = Path(__file__).resolve().parents[1]
# These need more than docs/example, so each has its own test. The tutorial's is test_tutorial.py.
PAGES_WITH_SETUP = {"cuda", "graphs", "huggingface", "k2", "tutorial", "vocab-size"}


class Example(NamedTuple):
    language: str  # "python" or "console".
    source: str
    expected_output: str


def read_examples(page):
    pattern = r"(?s)```(python|console)\n(.*?)```(?:\s*```text\n(.*?)```)?"
    examples = []
    for language, source, output in re.findall(pattern, (ROOT / page).read_text("utf-8")):
        if language == "console":
            output = re.sub(r"(?m)^\$ .*\n", "", source)
        examples.append(Example(language, source, output))
    return examples


def run_example(example, namespace):
    if example.language == "python":
        exec(example.source, namespace)
        return
    for arguments in re.findall(r"(?m)^\$ fltop (.*)", example.source):
        assert main(shlex.split(arguments)) == 0, arguments


@pytest.fixture
def check_examples(capsys):
    """`check_examples(page, **variables)` checks the page's examples, and returns their globals."""

    def check_page(page, **variables):
        examples = read_examples(page)
        assert any(example.expected_output for example in examples), f"{page} shows no output"
        capsys.readouterr()
        for example in examples:
            run_example(example, variables)
            assert capsys.readouterr().out == example.expected_output, example.source
        return variables

    return check_page


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a copy of docs/example, from which `../../recipes` is reachable."""
    directory = shutil.copytree(ROOT / "docs/example", tmp_path / "docs/example")
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize("module", [decoder_module, masking])
def test_doctests_pass(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize(
    "package",
    [
        "fltop",
        "fltop.calculus",
        "fltop.icefall",
        "fltop.kaldi",
        "fltop.pyctcdecode",
        "fltop.torchaudio",
        "fltop.transcription",
        "fltop.tuning",
    ],
)
def test_public_docstrings_name_parameters_and_have_example(package):
    module = importlib.import_module(package)
    assert set(module.__all__) <= set(dir(module))
    for member in filter(callable, (getattr(module, name) for name in module.__all__)):
        if not member.__module__.startswith(fltop.__name__):
            continue
        docstring = member.__doc__ + ((inspect.isclass(member) and member.__init__.__doc__) or "")
        assert "Example" in docstring, member
        # The parameters of `ctc_decoder` are torchaudio's, and are documented there.
        if inspect.isfunction(member) and member is not getattr(module, "ctc_decoder", None):
            assert all(name in docstring for name in inspect.signature(member).parameters), member


@pytest.mark.parametrize(
    "page",
    [
        f"docs/{path.name}"
        for path in sorted(ROOT.glob("docs/*.md"))
        if path.stem not in PAGES_WITH_SETUP and read_examples(path)
    ],
)
def test_page_examples_print_shown_output(page, example_directory, check_examples):
    check_examples(page)


def test_readme_examples_print_shown_output(monkeypatch, check_examples):
    monkeypatch.chdir(ROOT)
    check_examples("README.md")


@pytest.mark.gpu
def test_cuda_examples_print_shown_output(example_directory, check_examples):
    batch = torch.from_numpy(np.load("emissions.npy"))[None].cuda()
    lengths = torch.tensor([batch.shape[1]], dtype=torch.int32, device="cuda")
    check_examples("docs/cuda.md", batch=batch, lengths=lengths)


def test_graph_examples_print_shown_output_after_build_commands(example_directory, check_examples):
    commands = re.findall(
        r"(?m)^\.\./\.\./local/(.*)", (ROOT / "docs/graphs.md").read_text("utf-8")
    )
    for command in commands:
        run_local_script(*command.split())
    check_examples("docs/graphs.md")


@pytest.mark.skipif(not os.environ.get("FLTOP_K2_PYTHON"), reason="needs the k2 environment")
def test_k2_examples_print_shown_output(example_directory):
    examples = read_examples("docs/k2.md")
    script = "".join(example.source for example in examples)
    actual = subprocess.check_output([os.environ["FLTOP_K2_PYTHON"], "-c", script], text=True)
    assert actual == "".join(example.expected_output for example in examples) != ""


def test_vocab_size_examples_print_shown_output(data, example_directory, check_examples):
    Path("train-clean-100.txt").symlink_to(data / "text/train-clean-100.txt")
    check_examples("docs/vocab-size.md")


def test_hugging_face_examples_print_shown_output_and_compute_wer(
    example_directory, check_examples
):
    namespace = check_examples("docs/huggingface.md")

    # The truncated utterance has errors, and is padded with -100 as `Trainer` would pad it.
    emissions = np.load("emissions.npy")
    utterances = [emissions, emissions[:60]]
    references = ["IN THE SPRING HER PARTNER LISTENED BY THE CHURCH", "IN THE SPRING"]
    batches = [
        (logits[None], np.array([namespace["pipe"].tokenizer.encode(reference)]))
        for logits, reference in zip(utterances, references, strict=True)
    ]
    padded = functools.reduce(transformers.trainer_pt_utils.nested_concat, batches)
    actual = 100 * namespace["compute_metrics"](transformers.EvalPrediction(*padded))["wer"]
    hypotheses = [nbest[0].text for nbest in namespace["decoder"].decode_batch(utterances)]
    assert actual == pytest.approx(count_errors(references, hypotheses).percent)
    assert actual > 0


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8").lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_relative_links_resolve_to_file_and_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in list_anchors(target), (page, path, anchor)


def test_readme_links_to_every_page():
    linked_pages = set(
        re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8"))
    )
    assert linked_pages == {path.name for path in ROOT.glob("docs/*.md")}
