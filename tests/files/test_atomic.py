import os
import resource
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fltop.files.atomic import atomic_write
from fltop.files.text import write_text


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "old.txt"
    path.write_text("the old text")
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_atomic_write_preserves_mode_and_hides_temporary_file(old_file, mode):
    old_file.chmod(mode)
    with atomic_write(old_file) as temporary:
        temporary.write_text("new")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert (old_file.read_text(), stat.S_IMODE(old_file.stat().st_mode)) == ("new", mode)


def test_write_text_creates_file_with_default_mode(old_file):
    write_text(old_file.with_name("new"), "new")
    assert old_file.with_name("new").stat().st_mode == old_file.stat().st_mode


def test_write_text_preserves_owner(old_file):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(old_file, *owner)
    write_text(old_file, "new")
    assert (old_file.stat().st_uid, old_file.stat().st_gid) == owner


@pytest.mark.parametrize("text", ["short", "longer than the old text"])
@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_write_text_preserves_links(old_file, make_link, text):
    make_link(old_file, old_file.with_name("link"))
    write_text(old_file.with_name("link"), text)
    assert old_file.read_text() == text and old_file.samefile(old_file.with_name("link"))
    assert len(list(old_file.parent.iterdir())) == 2


def test_write_text_creates_target_of_dangling_symlink(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "target").read_text() == "new"


def test_write_text_writes_to_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        write_text(pipe, "new")
    assert received.result() == "new" and pipe.is_fifo()


@pytest.mark.parametrize("mode", ["a", "w"])
def test_write_text_to_dev_stdout_continues_at_current_offset(old_file, mode):
    program = """from fltop.files.text import write_text
print(1, flush=True); write_text("/dev/stdout", "2\\n"); print(3)"""
    with old_file.open(mode) as output:
        subprocess.run([sys.executable, "-c", program], stdout=output, check=True)
    assert old_file.read_text() == "the old text" * (mode == "a") + "1\n2\n3\n"


@pytest.mark.parametrize("name", ["x" * 250 + ".gz", "語" * 84 + ".gz"], ids=["ascii", "wide"])
def test_atomic_write_preserves_suffix_of_longest_names(tmp_path, name):
    with atomic_write(tmp_path / name) as temporary:
        temporary.write_text(temporary.suffix)
    assert (tmp_path / name).read_text() == ".gz"


@pytest.mark.parametrize("has_hard_link", [False, True])
def test_failed_write_names_path_and_leaves_file_intact(old_file, has_hard_link):
    if has_hard_link:
        os.link(old_file, old_file.with_name("link"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large: '.*/old\.txt'"):
        try:
            with atomic_write(old_file) as temporary:
                temporary.write_text("x" * 100)
                resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
                if not has_hard_link:  # With a link, the in-place copy fails instead.
                    temporary.write_text("x" * 100)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert old_file.read_text() == "the old text" and not list(old_file.parent.glob(".*"))


@pytest.mark.parametrize(("name", "message"), [(".", "is a directory"), ("no/file", "that exists")])
def test_write_text_rejects_directory_and_missing_parent(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        write_text(Path(tmp_path, name), "new")
