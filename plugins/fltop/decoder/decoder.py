"""`fltop.Decoder`: the decoder without any toolkit."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from fltop.alignment.tokens import align_paths
from fltop.decoder.model import CompatibilityOptions, CtcEngine, build_engine
from fltop.decoder.results import Hypothesis
from fltop.decoder.stream import Stream
from fltop.files.text import FilePath
from fltop.lm import LmSource, load_lm
from fltop.lm.ngram import NgramModel
from fltop.lm.pretrained import find_lm_directory, read_stored_lm, select_known_words
from fltop.options import (
    OPTIONS,
    DecoderOptions,
    HotwordSource,
    SearchOptions,
    expand_signature,
    read_settings,
    select_keys,
)
from fltop.pruning.emissions import Array
from fltop.vocabulary.lexicon_formats import LexiconSource
from fltop.vocabulary.token_formats import TokenSource, read_pretrained_tokens

# Options do not affect which kernels are compiled, and these make random emissions fast to decode.
_WARM_UP_OPTIONS = {
    "beam_size": 8,
    "beam_threshold": 100,
    "top_n": 8,
    "relative_threshold": 0,
    "warn_if_empty": False,
}
_WARM_UP_FRAMES, _WARM_UP_CHUNKS = 50, 40  # Enough for a stream to outgrow its initial buffers.


class SearchProfile(NamedTuple):
    """What `Decoder.profile` returns: three arrays with one item per frame."""

    tokens: np.ndarray  # The number of tokens that the search expanded, blank included.
    hypotheses: np.ndarray  # The number of hypotheses in the beam after the frame.
    best_path: np.ndarray  # The token of the best path.


class Decoder:
    """A CTC beam search over frames that FLToP has pruned.

    A decoder is thread-safe. It can be pickled to send it to a worker process, but not to store it:
    another version of fltop rejects the pickle.

    Example:
        >>> import numpy as np
        >>> emissions = np.log(np.eye(4)[[2, 2, 0, 2, 1, 3]] * 0.96 + 0.01)
        >>> decoder = Decoder(["<blk>", "|", "a", "b"])
        >>> decoder.decode(emissions)[0].text
        'aa b'
    """

    def __init__(
        self,
        tokens: TokenSource,
        lm: LmSource | None = None,
        lexicon: LexiconSource | None = None,
        *,
        settings: FilePath | None = None,
        **options: Unpack[DecoderOptions],
    ) -> None:
        """Read the files and prepare the search. docs/decoder.md says more about each argument.

        Args:
            tokens: the model's tokens, as a file, a list or a mapping from names to ids.
            lm: an ARPA file, a KenLM binary, or an object like torchaudio's `CTCDecoderLM`.
            lexicon: the only words that can be output, as a file or a mapping to spellings.
            settings: a file from `fltop tune`. The other arguments override it.
            **options
        """
        overrides = options if settings is None else read_settings(settings) | options
        self._set_engine(build_engine(tokens, lm, lexicon, overrides, CompatibilityOptions()))

    expand_signature(__init__, OPTIONS)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: FilePath,
        lm: LmSource | bool | None = True,
        lexicon: LexiconSource | None = None,
        *,
        settings: FilePath | None = None,
        **options: Unpack[DecoderOptions],
    ) -> "Decoder":
        """Create a decoder for a Hugging Face CTC model, without loading its network or torch.

        Args:
            name_or_folder: the model's name on the hub, or its directory.
            lm: True takes the model's `language_model/` directory, if it has one, with the weights
                stored there. None takes no LM, and anything else is as for `Decoder`.
            lexicon, settings, **options: as for `Decoder`. They override what the model stores.

        Example:
            decoder = Decoder.from_pretrained("facebook/wav2vec2-base-960h", lm="lm.arpa")
        """
        overrides = options if settings is None else read_settings(settings) | options
        return cls(**_read_pretrained_arguments(name_or_folder, lm, lexicon, overrides))

    @property
    def tokens(self) -> list[str]:
        """The names of the tokens, in the order of the emissions' columns."""
        return list(self._engine.model.tokens.names)

    @property
    def weight_names(self) -> list[str]:
        """Which of `lm_weight` and `word_score` have an effect on this decoder."""
        model = self._engine.model
        return ["lm_weight"] * (model.lm is not None) + ["word_score"] * model.has_words

    @property
    def weights(self) -> dict[str, float]:
        """The values of `lm_weight` and `word_score`, whether they were passed or are defaults."""
        return select_keys(self._engine.options, ("lm_weight", "word_score"))

    def with_options(
        self, hotwords: HotwordSource | None = None, /, **changes: Unpack[SearchOptions]
    ) -> "Decoder":
        """Create a decoder with other options, without reading the lexicon and the LM again.

        Args:
            hotwords: replace the decoder's hotwords. An empty list removes them.
            **changes: any options for the pruning, the beam, the scores and `nbest`.

        Example:
            fast = decoder.with_options(beam_size=10, top_n=4)
        """
        hotwords = changes.pop("hotwords", hotwords)
        decoder = copy.copy(self)
        changes |= {} if hotwords is None else {"hotwords": hotwords}
        decoder._set_engine(self._engine.with_options(changes))
        return decoder

    def decode(
        self, emissions: Array, *, hotwords: HotwordSource | None = None
    ) -> list[Hypothesis]:
        """Decode one utterance, and return up to `nbest` hypotheses, the best first.

        Args:
            emissions: (T, V) log-probabilities or logits, as a NumPy array or a torch tensor.
            hotwords: replace the decoder's hotwords for this call.

        Example:
            text = decoder.decode(emissions)[0].text
        """
        engine = self._get_engine(hotwords)
        return engine.decode_utterance(emissions, engine.results.build_hypotheses)

    def decode_batch(
        self,
        batch: Array | Sequence[Array],
        lengths: Array | None = None,
        threads: int | None = None,
        *,
        hotwords: HotwordSource | None = None,
        names: Sequence[object] | None = None,
    ) -> list[list[Hypothesis]]:
        """Decode many utterances, and return for each what `decode` would.

        Args:
            batch: padded (B, T, V) emissions, or a list of (T, V) ones.
            lengths: the number of frames in each utterance, if there is padding.
            threads: the number of threads. The default is one for each core.
            hotwords: replace the decoder's hotwords for this call.
            names: the utterances' names in warnings. The default is their indices.

        Example:
            texts = [hypotheses[0].text for hypotheses in decoder.decode_batch(batch, lengths)]
        """
        engine = self._get_engine(hotwords)
        return engine.decode_batch(batch, lengths, threads, engine.results.build_hypotheses, names)

    def align_text(self, emissions: Array, text: str) -> Hypothesis:
        """Find the times and the confidence of each word and line of a known transcript.

        The result has the words of `text` as they are written. Speech that `text` lacks is skipped,
        and words that were not spoken get a low confidence. The LM and the options have no effect.

        Args:
            emissions: as for `decode`, of any length.
            text: the transcript. Each line that is not empty becomes one of `Hypothesis.lines`.

        Example:
            starts = [word.start for word in decoder.align_text(emissions, "Hello, world!").words]
        """
        tokens, score, words, lines = self._engine.aligner.align_text(emissions, text)
        text = "\n".join(line.text for line in lines)
        return Hypothesis(text, tokens, score, words, score, 0.0, lines)

    def stream(
        self,
        *,
        hotwords: HotwordSource | None = None,
        endpoint: int | None = None,
        max_turn: int | None = None,
    ) -> Stream:
        """Open an utterance whose frames come in chunks. Any number may be open at once.

        Args:
            hotwords: replace the decoder's hotwords for this stream.
            endpoint: end a turn after this many blank frames. Its words become final, it appears
                in `Update.turns`, and the LM starts a new sentence. By default no turn ends.
            max_turn: also end a turn after at most this many frames, if possible between words.

        Example:
            stream = decoder.stream()
            final, tail = stream.feed(emissions[:10])
        """
        return Stream(self._get_engine(hotwords), endpoint, max_turn)

    def warm_up(self) -> None:
        """Load or compile every kernel that this decoder can need, so that no later call waits.

        That includes hotwords, n-best lists, streams, and the decoders that `with_options` makes.
        It excludes `align_text`, which loads its kernels when it first needs them.

        Example:
            decoder.warm_up()  # Before a service takes its first request.
        """
        engine = self._engine.with_options(_WARM_UP_OPTIONS)
        emissions = make_random_emissions(_WARM_UP_FRAMES, len(engine.tokens.names))
        # Sorting puts the pieces that start a word first. Any such text is a spellable hotword.
        model = engine.model
        texts = model.words if model.lexicon else map(str.strip, sorted(model.tokens.texts))
        spellable = list(itertools.islice(filter(str.isalnum, texts), 1))
        for hotwords, nbest, log_add in itertools.product(([], spellable), (1, 2), (False, True)):
            variant = engine.with_options(
                {"hotwords": hotwords, "nbest": nbest, "log_add": log_add}
            )
            for hypothesis in variant.decode_utterance(emissions, variant.results.build_hypotheses):
                _ = hypothesis.words, hypothesis.acoustic_score, hypothesis.lm_score
        # `log_add` disables the greedy search, whose single path would not overflow the buffers.
        stream = Stream(engine.with_options({"log_add": True}))
        for _ in range(_WARM_UP_CHUNKS):
            stream.feed(emissions)
        stream.finish()
        # Only with an adaptive beam does an n-best stream compare two searches.
        Stream(engine.with_options({"nbest": 2, "beam_size": None})).feed(emissions)

    def profile(self, emissions: Array) -> SearchProfile:
        """Decode one utterance, and return the search's statistics for each frame.

        Args:
            emissions: as for `decode`.

        Example:
            mean_beam = decoder.profile(emissions).hypotheses.mean()
        """
        search: Any = self._engine.acquire_search(is_small=True)
        sparse = search.pruner.prune(emissions)
        search.beam_sizes = np.zeros(len(sparse.frames), np.int32)
        search.init_decoding()
        buffers = search.finalize_decoding(sparse).buffers
        best_path = np.full(len(sparse.frames), self._engine.tokens.blank)
        for token in align_paths(buffers, sparse, self._engine.results.silence):
            best_path[token["start"] : token["end"]] = token["token"]
        return SearchProfile(sparse.frames["count"] + 1, search.beam_sizes, best_path)

    def _set_engine(self, engine: CtcEngine) -> None:
        self._engine = engine
        self._hotword_cache: tuple[list[str] | None, CtcEngine] = None, engine

    def _get_engine(self, hotwords: HotwordSource | None) -> CtcEngine:
        if hotwords is None:
            return self._engine
        # Callers tend to pass the same hotwords again, and lists are the fastest to compare.
        cached_hotwords, engine = self._hotword_cache
        if not (isinstance(hotwords, list) and hotwords == cached_hotwords):
            engine = engine.with_hotwords(hotwords)
            self._hotword_cache = (hotwords.copy() if isinstance(hotwords, list) else None), engine
        return engine


def make_random_emissions(frame_count: int, vocab_size: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 3, (frame_count, vocab_size))


def _read_pretrained_arguments(
    name_or_directory: FilePath,
    lm: LmSource | bool | None,
    lexicon: LexiconSource | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the arguments of `Decoder` that a Hugging Face model stores, with `overrides`."""
    overrides = dict(overrides)
    tokens = read_pretrained_tokens(name_or_directory, overrides.pop("language", None))
    blank, separator = overrides.pop("blank", None), overrides.pop("separator", None)
    arguments = {
        "tokens": tokens.output_names if lexicon is None else tokens.names,
        "blank": tokens.blank if blank is None else blank,
        "separator": tokens.separator if separator is None else separator,
        "lm": None if isinstance(lm, bool) else lm,
        "lexicon": lexicon,
    }
    if tokens.are_phonemes and lexicon is None:
        arguments["token_scheme"] = "subword-nmt"  # Each token without a marker is then a word.
    if lm is True and (lm_directory := find_lm_directory(name_or_directory)):
        stored = read_stored_lm(lm_directory)
        ngrams = load_lm(stored.path)
        assert isinstance(ngrams, NgramModel)
        arguments |= {"lm": ngrams, **stored.weights.to_options()}
        if lexicon is not None:
            arguments.pop("unk_score", None)  # It would allow words outside the lexicon.
        elif stored.unigrams:
            arguments["lm_vocabulary"] = select_known_words(ngrams, stored.unigrams)
    return arguments | overrides
