import os
import shutil
from types import SimpleNamespace

import pytest

from subprocess_helpers import RECIPE, make_recipe_command, run_command


@pytest.fixture(scope="session")
def experiment(tmp_path_factory):
    """The demo, run in a work directory whose name has shell metacharacters."""
    work_dir = tmp_path_factory.mktemp("recipe") / "it's $HOME; 100% *"
    # The recipe converts this back to upper case, so the results are those of the defaults.
    extra_text = work_dir.with_name("it's more $TEXT")
    extra_text.write_text((RECIPE / "demo/extra-text.txt").read_text().lower())
    options = "--extra-text", extra_text
    output = run_command(*make_recipe_command(work_dir, *options))
    (exp,) = (work_dir / "exp/demo").iterdir()
    data = work_dir / "data/demo"
    return SimpleNamespace(work_dir=work_dir, options=options, output=output, data=data, exp=exp)


@pytest.fixture
def rerun_command(experiment, tmp_path):
    """The command of `experiment`, on a copy of its work directory in `tmp_path`."""
    work_dir = shutil.copytree(experiment.work_dir, tmp_path / experiment.work_dir.name)
    return make_recipe_command(work_dir, *experiment.options)


@pytest.fixture(scope="session")
def k2_python():
    if "FLTOP_K2_PYTHON" not in os.environ:
        (pytest.fail if os.environ.get("FLTOP_NO_SKIPS") else pytest.skip)(
            "needs k2's interpreter in FLTOP_K2_PYTHON, as tests/run.sh sets it"
        )
    return os.environ["FLTOP_K2_PYTHON"]
