"""Reading `torch.save` archives through an allow-list of classes, so that no file can run code.

`torch.load` is unsuitable: with `weights_only` it rejects k2's RaggedTensor, and before torch 2.6
it can still execute code. Tensors are returned as read-only NumPy arrays, whichever device they
were saved from. Neither torch nor k2 is imported.
"""

import pickle
import zipfile
import zlib
from collections import OrderedDict
from typing import Any

import numpy as np

from fltop.files.text import FilePath

_STORAGE_DTYPES = {
    "BFloat16Storage": "<u2",
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "ShortStorage": "<i2",
}
# What a damaged archive or pickle can raise.
READ_ERRORS = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError),
)


class Ragged:
    """A `k2.RaggedTensor` of two axes. Row `r` is `values[row_splits[r] : row_splits[r + 1]]`."""

    row_splits: Any = None
    values: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.row_splits, _, self.values = state


class _DisallowedGlobalError(Exception):
    pass


def load_torch_file(path: FilePath) -> Any:
    """Load `path`, which may contain containers, numbers, strings, tensors and ragged tensors."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _RestrictedUnpickler(archive).load()
    except _DisallowedGlobalError as error:
        raise ValueError(
            f"{path} contains more than plain arrays: {error} is refused, as it could run code"
        ) from None
    except READ_ERRORS as error:
        raise ValueError(
            f"{path} is damaged, or was not written by torch.save of torch 1.6 or later: {error}"
        ) from None


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._root = archive, archive.namelist()[0].partition("/")[0]
        self._storages: dict[tuple[str, str], np.ndarray] = {}  # Views share their storage.
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise _DisallowedGlobalError(f"{module}.{name}")
        return _ALLOWED_GLOBALS[module, name]

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        _, storage_type, key, _device, _size = persistent_id
        if (storage_type, key) not in self._storages:
            content = self._archive.read(f"{self._root}/data/{key}")
            values = np.frombuffer(content, _STORAGE_DTYPES[storage_type])
            if storage_type == "BFloat16Storage":  # The upper half of a float32; NumPy lacks it.
                values = (values.astype(np.uint32) << 16).view(np.float32)
            self._storages[storage_type, key] = values
        return self._storages[storage_type, key]


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: object
) -> np.ndarray:
    """Return a view of `storage`. `offset` and `strides` count elements, not bytes."""
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min([offset, *strides]) < 0 or last >= len(storage):
        raise ValueError(
            f"a tensor with offset {offset}, shape {shape} and strides {strides} "
            f"lies outside its storage of {len(storage)} elements"
        )
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)


_ALLOWED_GLOBALS = {
    **{(module, name): name for module in ("torch", "torch.cuda") for name in _STORAGE_DTYPES},
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("_k2.ragged", "RaggedTensor"): Ragged,
}
