import functools
import gc
import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("fltop", derandomize=True, deadline=None, database=None)
settings.load_profile("fltop")

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
MAX_HUB_TIMEOUT_SECONDS = 86_400


def has_gpu():
    return bool(
        importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    )


def list_project_modules():
    plugins = ROOT / "plugins"
    for path in plugins.glob("fltop/**/*.py"):
        yield ".".join(path.relative_to(plugins).with_suffix("").parts).removesuffix(".__init__")
    for pattern in "local/*.py", "runner/*.py", "recipes/*/*.py", "tests/*.py":
        yield from (path.stem for path in ROOT.glob(pattern))
    yield "__main__"


def pytest_configure(config):
    # As in the fltop command. With torch imported, full collections slow down Numba's compiler.
    gc.set_threshold(100_000)
    # A DeprecationWarning is attributed to the calling module. Subprocesses inherit the variable.
    rules = [f"error::DeprecationWarning:{name}" for name in list_project_modules()]
    os.environ["PYTHONWARNINGS"] = ",".join(rules)
    for rule in *rules, r"error::DeprecationWarning:tests\..*":
        config.addinivalue_line("filterwarnings", rule)
    # A huge timeout overflows epoll in the hub's HTTP client, and every download then fails.
    if float(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_HUB_TIMEOUT_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)
    if not has_gpu():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module")
def scratch_directory(tmp_path_factory):
    """A temporary directory for property tests, whose examples cannot each have a `tmp_path`."""
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session")
def without_flashlight(tmp_path_factory):
    """An environment for child processes in which neither flashlight nor kenlm can be imported."""
    stubs = tmp_path_factory.mktemp("stubs")
    for name in "flashlight", "kenlm":
        (stubs / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    return os.environ | {"PYTHONPATH": str(stubs)}


@pytest.fixture(scope="session")
def data():
    """The directory of real emissions, text and language models."""
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("FLTOP_NO_SKIPS") else pytest.skip)(
            "needs the real data in ../shared/data"
        )
    return DATA


@pytest.fixture(scope="session")
def utterances(data):
    """`utterances(model, subset)` returns real float32 emissions and their transcripts."""

    def load_utterances(model, subset):
        lines = (data / "text" / f"{subset}.txt").read_text().splitlines()
        texts = dict(line.split(" ", 1) for line in lines)
        with np.load(data / model / f"{subset}.npz") as archive:
            return [archive[key].astype(np.float32) for key in archive], [
                texts[key] for key in archive
            ]

    return load_utterances


@pytest.fixture(scope="session")
def hlg_fst(data, tmp_path_factory):
    """`hlg_fst(model)` is the HLG.fst of the small 4-gram, made by the scripts in local/."""
    from fltop.lm import load_lm
    from graphs import build_fst

    root, arpa = tmp_path_factory.mktemp("fsts"), data / "lm/small.arpa"
    (root / "words").write_text("\n".join(load_lm(arpa).list_words()))

    @functools.cache
    def build_hlg(model):
        files = ["--tokens", data / model / "tokens.txt", "--lexicon", data / model / "lexicon.txt"]
        return build_fst(root / model, arpa, *files, "--words", root / "words")

    return build_hlg
