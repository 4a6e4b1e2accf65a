"""icefall's CTC prefix searches, on FLToP's search. See docs/k2.md."""

import lazy_loader

# Lazy, because `fltop run` imports this package from within `import icefall`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
