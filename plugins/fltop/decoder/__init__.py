"""The decoders that users call, and the engines that they share with the plugins."""

import lazy_loader

# The pickles of version 0.1.0 name `fltop.decoder.Decoder`.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"decoder": ["Decoder"]})
