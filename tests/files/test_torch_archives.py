"""These run under both torch versions that tests/run.sh installs."""

import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch

from fltop.files.torch_archives import load_torch_file


def rewrite_pickle(path, transform):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, transform(content) if name.endswith("data.pkl") else content)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pt"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_load_torch_file_reads_tensors_and_views(path, dtype):
    tensor = (torch.arange(24) / 4).to(getattr(torch, dtype)).view(4, 6)
    views = [tensor, tensor.T, tensor[1:, ::2], tensor[2, 3], tensor[4:], tensor[:1].expand(3, 6)]
    torch.save({"views": views, "weight": torch.nn.Parameter(torch.ones(2)), "n": 1}, path)
    loaded = load_torch_file(path)
    assert [view.tolist() for view in loaded["views"]] == [view.tolist() for view in views]
    assert (loaded["weight"].tolist(), loaded["n"]) == ([1, 1], 1)


def test_load_torch_file_reads_cuda_tensors(path):
    torch.save(torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu"), path)
    rewrite_pickle(path, lambda content: content.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes()
    assert load_torch_file(path).tolist() == [1, 1]


@pytest.mark.parametrize("is_zip", [True, False])
def test_load_torch_file_executes_no_code(path, tmp_path, is_zip):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save([CreatesFile()], path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match="io.open is refused" if is_zip else "torch 1.6"):
        load_torch_file(path)
    assert not (tmp_path / "created").exists()


def test_load_torch_file_rejects_tensor_outside_storage(path):
    torch.save(torch.ones(77), path)
    rewrite_pickle(path, lambda content: content.replace(b"KM\x85", b"KN\x85"))  # A shape of 78.
    with pytest.raises(ValueError, match="outside its storage"):
        load_torch_file(path)


def test_corrupt_pickle_raises_value_error_or_loads_readable_arrays(path):
    rng, rejected_count = np.random.default_rng(0), 300

    def corrupt_byte(content):
        offset = rng.integers(len(content))
        return content[:offset] + rng.bytes(1) + content[offset + 1 :]

    for _ in range(300):
        torch.save([torch.ones(3, 4)], path)
        rewrite_pickle(path, corrupt_byte)
        with suppress(ValueError):
            repr(load_torch_file(path))
            rejected_count -= 1
    assert rejected_count > 200
