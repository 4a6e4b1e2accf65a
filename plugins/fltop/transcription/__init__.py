"""Audio files to timed words, with a Hugging Face CTC model. See docs/command-line.md."""

import lazy_loader

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
DEFAULT_WINDOW_SECONDS = 20.0
DEFAULT_LATENCY_SECONDS = 2.0
DEFAULT_ENDPOINT_SECONDS = 1.0
DEFAULT_MAX_TURN_SECONDS = 30.0

# torch and transformers take seconds to import, and `fltop transcribe --help` needs neither.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
