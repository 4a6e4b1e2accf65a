"""FLToP for k2 and icefall. See docs/k2.md."""

import lazy_loader

# Lazy, because `fltop run` imports this package from within `import k2`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
