"""The package is built, installed outside the checkout, and run by concurrent processes."""

import os
import shutil
import subprocess
import sys

import pytest

from subprocess_helpers import ROOT, run_command

PROGRAM = """
import sys, fltop, numpy
assert fltop.__file__.startswith(sys.argv[1]), fltop.__file__
print(fltop.Decoder(["-", "a", "b"]).decode(numpy.eye(3)[[1, 2]] * 9)[0].text)
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "plugins",
        directory / "plugins",
        ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"),
    )
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, directory)
    git = "git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "test"]:
        run_command(*git, *arguments)
    return directory


def install_package(source, target):
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        target,
        source,
    )
    return sorted(path.relative_to(target) for path in (target / "fltop").rglob("*.py"))


def start_without_writable_cache(site_directory):
    """Block each cache directory with a file, because file permissions do not apply to root."""
    for directory in [path.parent for path in site_directory.rglob("__init__.py")]:
        shutil.rmtree(directory / "__pycache__", ignore_errors=True)
        (directory / "__pycache__").touch()
    environment = {"PYTHONPATH": str(site_directory), "HOME": os.devnull}
    command = [sys.executable, "-c", PROGRAM, site_directory]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def test_wheel_and_git_url_install_working_decoder(repository, tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, repository)
    site_directory, sources = tmp_path / "site", repository / "plugins"
    expected = sorted(path.relative_to(sources) for path in sources.rglob("*.py"))
    assert install_package(next(tmp_path.glob("*.whl")), site_directory) == expected
    assert install_package(f"git+{repository.as_uri()}", tmp_path / "from git") == expected

    command = [sys.executable, "-c", PROGRAM, site_directory]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    jobs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    jobs.append(start_without_writable_cache(tmp_path / "from git"))
    assert [job.communicate()[0] for job in jobs] == [b"ab\n"] * 3
    log = subprocess.check_output(command, env=environment | {"NUMBA_DEBUG_CACHE": "1"})
    assert b"data loaded" in log and b"data saved" not in log and log.endswith(b"ab\n")
