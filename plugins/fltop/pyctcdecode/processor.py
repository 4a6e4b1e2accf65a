"""The repairs that transformers 5.27's `Wav2Vec2ProcessorWithLM` needs with any decoder.

Its `from_pretrained` calls a removed method, and its check of the vocabulary normalizes word pieces
as if they were letters.
"""

from typing import Any

import transformers

from fltop.pyctcdecode.alphabet import Alphabet


def install() -> None:
    processor_class: Any = transformers.Wav2Vec2ProcessorWithLM
    find_missing_letters = processor_class.get_missing_alphabet_tokens

    def find_missing_tokens(decoder: Any, tokenizer: Any) -> set[str]:
        if not (missing := find_missing_letters(decoder, tokenizer)):
            return missing
        return {*Alphabet.build_alphabet(tokenizer.get_vocab()).labels} - {
            *decoder._alphabet.labels
        }

    processor_class.get_missing_alphabet_tokens = staticmethod(find_missing_tokens)
    mixin: Any = transformers.ProcessorMixin
    if not hasattr(mixin, "_get_arguments_from_pretrained"):
        mixin._get_arguments_from_pretrained = staticmethod(_load_components)


def _load_components(model: Any, **options: Any) -> list[Any]:
    loaders: list[Any] = [transformers.AutoFeatureExtractor, transformers.AutoTokenizer]
    return [loader.from_pretrained(model, **options) for loader in loaders]
