"""pyctcdecode's interface on fltop's search. See docs/pyctcdecode.md."""

import lazy_loader

# Lazy, so that transformers' availability check under `fltop run` does not import Numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
