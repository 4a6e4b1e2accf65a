"""The import hook that `fltop run` installs in each Python process of the script.

To support another toolkit, add it to `REPLACEMENTS`, and have its plugin call `count_frames`.
"""

import atexit
import importlib.abc
import importlib.util
import json
import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from fltop.runtime.patching import FRAME_COUNT_DIRECTORY_VARIABLE, read_frame_counts

RUN_CONFIG_VARIABLE = "FLTOP_RUN"


class Replacement(NamedTuple):
    """How a plugin replaces a toolkit's module.

    Attributes:
        plugin: the plugin's module. Its `install` is called after the toolkit's is imported.
        description: what the report at exit calls it. Empty if the plugin decodes nothing.
        option_group: the options that `install` receives: "pruning", "search", or "" for none.
        is_alias: import `plugin` instead of the toolkit, which then need not be installed.
    """

    plugin: str
    description: str = ""
    option_group: str = ""
    is_alias: bool = False


REPLACEMENTS = {
    "torchaudio.models.decoder": Replacement(
        "fltop.torchaudio", "torchaudio's CTC decoders", "search"
    ),
    "k2": Replacement("fltop.k2", "k2.intersect_dense_pruned", "pruning"),
    "icefall.decode": Replacement("fltop.icefall", "icefall's prefix searches", "pruning"),
    "kaldi_decoder": Replacement("fltop.kaldi", "kaldi_decoder.FasterDecoder", "pruning"),
    "pyctcdecode": Replacement("fltop.pyctcdecode", "pyctcdecode", is_alias=True),
    "transformers.models.wav2vec2_with_lm.processing_wav2vec2_with_lm": Replacement(
        "fltop.pyctcdecode.processor"
    ),
}


class ImportHook:
    """A meta path finder that applies `REPLACEMENTS`, with the options in `option_groups`."""

    def __init__(self, option_groups: dict[str, dict[str, Any]]) -> None:
        self._option_groups, self._is_delegating = option_groups, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if self._is_delegating:
            return None
        if name == "kenlm":  # transformers uses pyctcdecode only if kenlm is importable too.
            return self._find_installed_spec(name) or _make_alias_spec(
                name, "fltop.pyctcdecode.kenlm"
            )
        package, dot, submodule = name.partition(".")
        if package in REPLACEMENTS and REPLACEMENTS[package].is_alias:
            return _make_alias_spec(name, REPLACEMENTS[package].plugin + dot + submodule)
        if name not in REPLACEMENTS:
            return None
        if (spec := self._find_installed_spec(name)) and spec.loader:
            self._install_after_import(spec.loader, REPLACEMENTS[name])
        return spec

    def _install_after_import(self, loader: Any, replacement: Replacement) -> None:
        original_exec_module = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original_exec_module(module)
            options = self._option_groups.get(replacement.option_group, {})
            importlib.import_module(replacement.plugin).install(**options)

        loader.exec_module = exec_module

    def _find_installed_spec(self, name: str) -> ModuleSpec | None:
        self._is_delegating = True
        try:
            return importlib.util.find_spec(name)
        finally:
            self._is_delegating = False


class _AliasLoader(importlib.abc.Loader):
    def exec_module(self, module: Any) -> None:
        # An import returns the entry in `sys.modules`, so both names share one module object.
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _make_alias_spec(name: str, target_name: str) -> ModuleSpec | None:
    return importlib.util.find_spec(target_name) and ModuleSpec(
        name, _AliasLoader(), loader_state=target_name
    )


def install_import_hook() -> None:
    config = json.loads(os.environ[RUN_CONFIG_VARIABLE])
    sys.meta_path.insert(0, ImportHook(config["options"]))
    atexit.register(_report_frame_counts, config["pid"], os.environ[FRAME_COUNT_DIRECTORY_VARIABLE])


def _report_frame_counts(script_pid: int, directory: str) -> None:
    if os.getpid() == script_pid:  # Child processes register this handler too.
        frame_counts = read_frame_counts(directory)
        decoders = {entry.plugin: entry.description for entry in REPLACEMENTS.values()}
        summary = "; ".join(
            f"replaced {description} and decoded {count:,} frame{'s' * (count > 1)}"
            for plugin, description in decoders.items()
            if (count := frame_counts[plugin])
        )
        fallback = f"decoded nothing; it can replace {', '.join(filter(None, decoders.values()))}"
        print(f"fltop run: {summary or fallback}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
