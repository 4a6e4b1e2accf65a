"""Atomic writes: a failure leaves the old file intact, and no partial new file.

The content is written to a hidden temporary file, which is then renamed. A rename would destroy a
device, a pipe, a hard link or another user's ownership, so for those the content is copied instead.
"""

import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OUT_OF_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def check_writable(path: Path) -> None:
    """Raise the error that `atomic_write(path)` would, so that a command can fail early."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory, not a file")
    modified_path = path if path.exists() else path.resolve().parent
    if not (path.exists() or modified_path.is_dir()):
        raise ValueError(f"{path} must name a file in a directory that exists")
    if _find_descriptor(path) is None and not os.access(modified_path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or an open descriptor, which a write appends to."""
    return _find_descriptor(path) is not None or (path.exists() and not path.is_file())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file, whose content replaces that of `path` unless the block raises.

    It has the suffix of `path`, because libraries infer the format from that.
    """
    check_writable(path)
    target, descriptor = path.resolve(), _find_descriptor(path)
    may_rename = not is_stream(path) and os.access(target.parent, os.W_OK)
    directory = target.parent if may_rename else Path(tempfile.gettempdir())
    temporary = directory / f".partial-{uuid.uuid4().hex[:12]}-{path.name[-40:]}"
    try:
        # The existing file may be private, so its replacement is private until the rename.
        temporary.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        yield temporary
        if is_stream(path):
            with (
                temporary.open("rb") as source,
                open(path if descriptor is None else os.dup(descriptor), "wb") as stream,
            ):
                shutil.copyfileobj(source, stream)
        elif not (may_rename and _try_rename(temporary, target)):
            _copy_in_place(temporary, target)
    except OSError as error:
        if error.filename == str(temporary) or error.errno in _OUT_OF_SPACE_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _find_descriptor(path: Path) -> int | None:
    """Return the descriptor behind a `path` such as /dev/stdout, which reopening would truncate."""
    while path.exists():
        if path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _try_rename(temporary: Path, target: Path) -> bool:
    """Rename `temporary` to `target`, unless that would lose its hard links, owner or mode."""
    with temporary.open("r+b") as file:
        os.fsync(file)  # Some file systems report a full disk only now.
    if not target.exists():
        temporary.replace(target)
        return True
    old, new = target.stat(), temporary.stat()
    if old.st_nlink > 1:
        return False
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(target)
    except OSError:  # `target` belongs to another user, or is a bind mount.
        return False
    return True


def _copy_in_place(temporary: Path, target: Path) -> None:
    old_size = target.stat().st_size
    with temporary.open("rb") as source:
        try:  # Extend `target` first, so that a full disk fails before an old byte changes.
            with target.open("ab") as destination:
                source.seek(old_size)
                shutil.copyfileobj(source, destination)
        except BaseException:
            os.truncate(target, old_size)
            raise
        with target.open("r+b") as destination:
            source.seek(0)
            shutil.copyfileobj(source, destination)
            destination.truncate()
            os.fsync(destination)
