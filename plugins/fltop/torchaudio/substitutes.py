"""Substitutes for the classes of `torchaudio.models.decoder` that require flashlight."""

from collections.abc import Iterable
from functools import cached_property
from itertools import count, filterfalse
from typing import NamedTuple

import torch

from torchaudio import utils

_HAS_LM = {"librispeech": False, "librispeech-3-gram": True, "librispeech-4-gram": True}


class CTCHypothesis(NamedTuple):
    """One result of a `CTCDecoder`. `words` is empty without a lexicon.

    Example:
        text = " ".join(decoder(batch)[0][0].words)
    """

    tokens: torch.Tensor
    words: list[str]
    score: float
    timesteps: torch.Tensor


class CTCDecoder:
    """The type of what `ctc_decoder` returns.

    Example:
        decoder: CTCDecoder = ctc_decoder("lexicon.txt", "tokens.txt")
    """

    blank: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("CTCDecoder's constructor needs flashlight's objects; call ctc_decoder()")

    # Although private, these two are called by programs that compute alignments themselves.
    def _get_tokens(self, idxs: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(idxs, dtype=torch.long)[self._get_timesteps(idxs)]

    def _get_timesteps(self, idxs: torch.Tensor) -> torch.Tensor:
        tokens, run_lengths = torch.as_tensor(idxs).unique_consecutive(return_counts=True)
        return (run_lengths.cumsum(0) - run_lengths)[tokens != self.blank].int()


class CTCDecoderLMState:
    """A history of words or tokens. Hypotheses merge if their states are the same object.

    Example:
        next_state = state.child(word_index)
    """

    @cached_property
    def children(self) -> dict[int, "CTCDecoderLMState"]:
        return {}

    def child(self, usr_index: int) -> "CTCDecoderLMState":
        """Return the state after the word or token `usr_index`, creating it on first use."""
        if usr_index not in self.children:
            self.children[usr_index] = CTCDecoderLMState()
        return self.children[usr_index]

    def compare(self, state: "CTCDecoderLMState") -> int:
        """Return 0 if `state` is this object, else -1 or 1 in an arbitrary but stable order."""
        return (id(self) > id(state)) - (id(self) < id(state))


class CTCDecoderLM:
    """The base class of a language model in Python. See docs/torchaudio.md.

    Example:
        decoder = ctc_decoder("lexicon.txt", "tokens.txt", lm=MySubclassOfIt())
    """

    def start(self, start_with_nothing: bool) -> CTCDecoderLMState:
        """Return the start-of-sentence state, or the empty context if `start_with_nothing`."""
        raise NotImplementedError(f"{type(self).__name__} must define start")

    def score(
        self, state: CTCDecoderLMState, usr_token_idx: int
    ) -> tuple[CTCDecoderLMState, float]:
        """Return the next state and the score of the word or token `usr_token_idx` in `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define score")

    def finish(self, state: CTCDecoderLMState) -> tuple[CTCDecoderLMState, float]:
        """Return the final state and the end-of-sentence score in `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define finish")


class Dictionary:
    """A decoder's `tokens_dict` or `word_dict`, with the methods of flashlight's class."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._indices: dict[str, int] = {}
        self._entries: dict[int, str] = {}
        self._default_index: int | None = None
        for entry in entries:
            self.add_entry(entry)

    def add_entry(self, entry: str, idx: int | None = None) -> None:
        if entry in self._indices:
            raise ValueError(f"the dictionary already has {entry!r}")
        if idx is None:
            idx = next(filterfalse(self._entries.__contains__, count(len(self._entries))))
        self._indices[entry] = idx
        self._entries.setdefault(idx, entry)

    def set_default_index(self, idx: int) -> None:
        self._default_index = idx

    def get_index(self, entry: str) -> int:
        if (index := self._indices.get(entry, self._default_index)) is None:
            raise ValueError(f"the dictionary has no {entry!r}")
        return index

    def get_entry(self, idx: int) -> str:
        if int(idx) not in self._entries:
            raise ValueError(f"the dictionary has no index {idx}")
        return self._entries[int(idx)]

    def contains(self, entry: str) -> bool:
        return entry in self._indices

    def entry_size(self) -> int:
        return len(self._indices)

    def index_size(self) -> int:
        return len(self._entries)

    def is_contiguous(self) -> bool:
        return self._entries.keys() == set(range(len(self._entries)))

    def map_entries_to_indices(self, entries: Iterable[str]) -> list[int]:
        return list(map(self.get_index, entries))

    def map_indices_to_entries(self, indices: Iterable[int]) -> list[str]:
        return list(map(self.get_entry, indices))


class PretrainedFiles(NamedTuple):
    lexicon: str
    tokens: str
    lm: str | None


def download_pretrained_files(model: str) -> PretrainedFiles:
    """Download torchaudio's LibriSpeech decoder files, unless they are in its cache.

    Args:
        model: "librispeech", which has no LM, "librispeech-3-gram" or "librispeech-4-gram".

    Example:
        files = download_pretrained_files("librispeech-4-gram")
        decoder = ctc_decoder(files.lexicon, files.tokens, files.lm)
    """
    if model not in _HAS_LM:
        raise ValueError(f"{model} is not supported; choose one of {', '.join(_HAS_LM)}")
    directory = f"decoder-assets/{model}"
    # Older releases of torchaudio have only the public name, and newer ones only the private.
    download_asset = getattr(utils, "_download_asset", None) or utils.download_asset
    return PretrainedFiles(
        lexicon=download_asset(f"{directory}/lexicon.txt"),
        tokens=download_asset(f"{directory}/tokens.txt"),
        lm=download_asset(f"{directory}/lm.bin") if _HAS_LM[model] else None,
    )
