"""FLToP for torchaudio: `torchaudio.models.decoder`, with faster factories of the same names."""

import lazy_loader

# Lazy, so that `install` imports neither Numba nor torchaudio's CUDA library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
