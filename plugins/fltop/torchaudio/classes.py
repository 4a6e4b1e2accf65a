"""torchaudio's decoder classes if flashlight is installed, and otherwise their substitutes."""

FLASHLIGHT_NAMES = (
    "CTCDecoder",
    "CTCDecoderLM",
    "CTCDecoderLMState",
    "CTCHypothesis",
    "download_pretrained_files",
)

try:
    from flashlight.lib.text import dictionary as flashlight_dictionary
    from flashlight.lib.text.dictionary import Dictionary
    from torchaudio.models.decoder._ctc_decoder import (
        CTCDecoder,
        CTCDecoderLM,
        CTCDecoderLMState,
        CTCHypothesis,
        download_pretrained_files,
    )
except ImportError:
    from fltop.torchaudio.substitutes import (
        CTCDecoder,
        CTCDecoderLM,
        CTCDecoderLMState,
        CTCHypothesis,
        Dictionary,
        download_pretrained_files,
    )

    flashlight_dictionary = None

__all__ = [
    "CTCDecoder",
    "CTCDecoderLM",
    "CTCDecoderLMState",
    "CTCHypothesis",
    "Dictionary",
    "download_pretrained_files",
    "flashlight_dictionary",
]
