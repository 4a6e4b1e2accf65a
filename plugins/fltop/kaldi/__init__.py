"""FLToP behind the `FasterDecoder` of the package kaldi-decoder. See docs/graphs.md."""

import importlib

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Under `fltop run` this import calls `install`, which fails if a submodule is partially imported.
importlib.import_module("kaldi_decoder")
