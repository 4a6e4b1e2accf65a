"""CTC decoding with frame-level token pruning. Start with `help(fltop.Decoder)`."""

import sys

import lazy_loader

from fltop.runtime import pickles

# Importing Numba takes a third of a second, which `fltop --help` should not pay.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Module paths in the pickles of earlier versions. Results are loaded; decoders are rejected.
for _name in "hypothesis", "words", "stream":
    sys.modules[f"fltop.{_name}"] = sys.modules[__name__]
for _name in "engine", "decoder.ctc", "decoder.graph":
    sys.modules[f"fltop.{_name}"] = pickles
