"""Patches `torchaudio.models.decoder`, so that unmodified programs use FLToP."""

import importlib
import inspect
from collections.abc import Callable
from types import EllipsisType
from typing import Any

from fltop.options import PRUNING_NAMES, RELATIVE_THRESHOLD, PruningRule, select_keys
from fltop.runtime.patching import Patch

_patch = Patch()


def install(
    top_n: int | EllipsisType | None = ...,
    relative_threshold: float = RELATIVE_THRESHOLD,
    **search: Any,
) -> Patch:
    """Make torchaudio's `ctc_decoder` and `cuda_ctc_decoder` build FLToP decoders.

    Call it before the program imports those names. `uninstall()`, or the end of a `with` block,
    undoes it.

    Args:
        top_n: FLToP's N. If specified, it overrides the program's `beam_size_token`.
        relative_threshold: FLToP's R.
        **search: arguments of `ctc_decoder` that override the program's.

    Example:
        with fltop.torchaudio.install(top_n=4):
            from torchaudio.models.decoder import ctc_decoder
    """
    PruningRule(None if top_n is ... else top_n, relative_threshold)  # Validate before patching.
    host_module = importlib.import_module("torchaudio.models.decoder")
    classes = importlib.import_module("fltop.torchaudio.classes")
    for name in classes.FLASHLIGHT_NAMES:  # Without flashlight, torchaudio has none of them.
        _patch.replace(host_module, name, getattr(classes, name))
    for name, top_n_name in (("ctc_decoder", "beam_size_token"), ("cuda_ctc_decoder", "top_n")):
        overrides: dict[str, Any] = {} if top_n is ... else {top_n_name: top_n}
        overrides |= search if name == "ctc_decoder" else select_keys(search, PRUNING_NAMES)
        _patch.replace(host_module, name, _wrap_factory(name, overrides, relative_threshold))
    return _patch


def uninstall() -> None:
    """Restore torchaudio's factories. Existing decoders keep working.

    Example:
        fltop.torchaudio.uninstall()
    """
    _patch.undo()


def _wrap_factory(
    name: str, overrides: dict[str, Any], relative_threshold: float
) -> Callable[..., Any]:
    """Wrap the factory `name`. Precedence: `overrides`, the caller, then `relative_threshold`."""

    def build_decoder(*args: Any, **kwargs: Any) -> Any:
        factory = getattr(importlib.import_module("fltop.torchaudio"), name)
        arguments = inspect.signature(factory).bind_partial(*args).arguments | kwargs
        return factory(**{"relative_threshold": relative_threshold, **arguments, **overrides})

    build_decoder.__name__ = build_decoder.__qualname__ = name
    return build_decoder
