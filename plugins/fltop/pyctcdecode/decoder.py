"""pyctcdecode's decoder, with its arguments, units and results."""

# ruff: noqa: F401
# Programs also import from this module the names that pyctcdecode's imports or defines for itself.

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from fltop.files.hub import resolve_model_directory
from fltop.files.text import FilePath, read_text, write_text
from fltop.lm.pretrained import LM_DIRECTORY_NAME, find_lm_directory
from fltop.options import select_keys
from fltop.pruning.emissions import Array
from fltop.pyctcdecode.alphabet import BPE_TOKEN, Alphabet, logger, verify_alphabet_coverage
from fltop.pyctcdecode.beams import Frames, LMState, OutputBeam, OutputBeamMPSafe, WordFrames
from fltop.pyctcdecode.constants import (
    DEFAULT_ALPHA,
    DEFAULT_BEAM_WIDTH,
    DEFAULT_BETA,
    DEFAULT_HOTWORD_WEIGHT,
    DEFAULT_MIN_TOKEN_LOGP,
    DEFAULT_PRUNE_BEAMS,
    DEFAULT_PRUNE_LOGP,
    DEFAULT_SCORE_LM_BOUNDARY,
    DEFAULT_UNK_LOGP_OFFSET,
    MIN_TOKEN_CLIP_P,
)
from fltop.pyctcdecode.language_model import (
    AbstractLanguageModel,
    HotwordScorer,
    LanguageModel,
    load_unigram_set_from_arpa,
)
from fltop.pyctcdecode.partial import EMPTY_START_BEAM, NULL_FRAMES, Beam, LMBeam, resume_stream
from fltop.pyctcdecode.translation import PLUGIN, SearchParameters, Translator, use_lm_context
from fltop.runtime.patching import count_frames
from fltop.vocabulary.token_formats import load_tokens, read_pretrained_tokens

LMScoreCacheKey = tuple[str, bool]
LMScoreCacheValue = tuple[float, float, LMState]
NpFloat: TypeAlias = np.floating[Any]
FloatVar = TypeVar("FloatVar", bound=NpFloat)
Shape = TypeVar("Shape")

_HUB_OPTIONS = "revision", "token", "local_files_only", "force_download", "local_dir", "endpoint"


class BeamSearchDecoderCTC:
    """A CTC beam search with pyctcdecode's interface. `build_ctcdecoder` makes one from files.

    It is thread-safe, and can be pickled for a worker process.

    Args:
        alphabet: the labels of the logits' columns.
        language_model: an LM of words, with its weights.

    Example:
        decoder = BeamSearchDecoderCTC(Alphabet.build_alphabet(labels), LanguageModel("lm.arpa"))
        text = decoder.decode(logits)
    """

    # transformers reads these three, `_alphabet` and `_model_key`.
    _ALPHABET_SERIALIZED_FILENAME = "alphabet.json"
    _LANGUAGE_MODEL_SERIALIZED_DIRECTORY = LM_DIRECTORY_NAME
    model_container: ClassVar[WeakKeyDictionary[Translator, Any]] = WeakKeyDictionary()

    def __init__(
        self, alphabet: Alphabet, language_model: AbstractLanguageModel | None = None
    ) -> None:
        self._alphabet, self._language_model = alphabet, language_model
        self._translator = self._model_key = Translator(alphabet, language_model)
        self.model_container[self._model_key] = language_model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._alphabet, self._language_model)

    def decode(
        self,
        logits: Array,
        beam_width: int = DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = DEFAULT_PRUNE_LOGP,
        token_min_logp: float = DEFAULT_MIN_TOKEN_LOGP,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = DEFAULT_HOTWORD_WEIGHT,
        lm_start_state: LMState | None = None,
    ) -> str:
        """Return the best transcript of one utterance.

        Args:
            logits: (T, V) logits, log-probabilities or probabilities.
            beam_width: the maximum number of hypotheses per frame.
            beam_prune_logp: the minimum score of a hypothesis relative to the best, in nats.
            token_min_logp: the minimum score of a token relative to its frame's best, in nats.
            hotwords: words to boost. Each word of a phrase is boosted independently.
            hotword_weight: the score that each occurrence adds.
            lm_start_state: the `last_lm_state` of a beam that this utterance continues.

        Example:
            text = decoder.decode(logits, hotwords=["Kubernetes"])
        """
        scorer = HotwordScorer.build_scorer(hotwords, hotword_weight)
        parameters = SearchParameters(beam_width, beam_prune_logp, token_min_logp, scorer)
        engine = self._translator.get_engine(parameters, lm_start_state)
        emissions = self._translator.to_emissions(logits)
        count_frames(PLUGIN, [len(emissions)])
        with use_lm_context(lm_start_state, engine.model):
            return engine.decode_utterance(emissions, engine.results.build_best_texts)

    def decode_beams(
        self,
        logits: Array,
        beam_width: int = DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = DEFAULT_PRUNE_LOGP,
        token_min_logp: float = DEFAULT_MIN_TOKEN_LOGP,
        prune_history: bool = DEFAULT_PRUNE_BEAMS,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = DEFAULT_HOTWORD_WEIGHT,
        lm_start_state: LMState | None = None,
    ) -> list[OutputBeam]:
        """Return the transcripts within the beam, the best first, with word frames and scores.

        Args:
            prune_history: return only the best of the beams that end in the same words.
            The others are as for `decode`.

        Example:
            text, _, text_frames, logit_score, lm_score = decoder.decode_beams(logits)[0]
        """
        scorer = HotwordScorer.build_scorer(hotwords, hotword_weight)
        parameters = SearchParameters(beam_width, beam_prune_logp, token_min_logp, scorer)
        emissions = self._translator.to_log_probabilities(logits)
        count_frames(PLUGIN, [len(emissions)])
        return self._translator.decode_beams(emissions, parameters, prune_history, lm_start_state)

    def decode_batch(
        self,
        pool: Any,
        logits_list: Iterable[Array],
        beam_width: int = DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = DEFAULT_PRUNE_LOGP,
        token_min_logp: float = DEFAULT_MIN_TOKEN_LOGP,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = DEFAULT_HOTWORD_WEIGHT,
    ) -> list[str]:
        """Return the result of `decode` for each utterance.

        Args:
            pool: ignored, and may be None. The batch is decoded on one thread per core.
            logits_list: a list of (T, V) arrays, or one (B, T, V) array padded with -100.
            The others are as for `decode`.

        Example:
            texts = decoder.decode_batch(None, [first, second])
        """
        scorer = HotwordScorer.build_scorer(hotwords, hotword_weight)
        parameters = SearchParameters(beam_width, beam_prune_logp, token_min_logp, scorer)
        engine = self._translator.get_engine(parameters)
        batch = list(map(self._translator.to_emissions, logits_list))
        count_frames(PLUGIN, map(len, batch))
        return engine.decode_batch(batch, None, None, engine.results.build_best_texts)

    def decode_beams_batch(
        self,
        pool: Any,
        logits_list: Iterable[Array],
        beam_width: int = DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = DEFAULT_PRUNE_LOGP,
        token_min_logp: float = DEFAULT_MIN_TOKEN_LOGP,
        prune_history: bool = DEFAULT_PRUNE_BEAMS,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = DEFAULT_HOTWORD_WEIGHT,
    ) -> list[list[OutputBeamMPSafe]]:
        """Return the result of `decode_beams` for each utterance, without the LM's states.

        The arguments are as for `decode_batch` and `decode_beams`.

        Example:
            texts = [beams[0][0] for beams in decoder.decode_beams_batch(None, [first, second])]
        """
        scorer = HotwordScorer.build_scorer(hotwords, hotword_weight)
        parameters = SearchParameters(beam_width, beam_prune_logp, token_min_logp, scorer)
        engine = self._translator.get_nbest_engine(parameters, None)
        batch = list(map(self._translator.to_log_probabilities, logits_list))
        count_frames(PLUGIN, map(len, batch))
        return [
            [
                OutputBeamMPSafe(beam.text, *beam[2:])
                for beam in self._translator.to_beams(hypotheses, parameters, prune_history, None)
            ]
            for hypotheses in engine.decode_batch(
                batch, None, None, engine.results.build_hypotheses
            )
        ]

    def get_starting_state(self) -> tuple[list[Beam], dict[Any, Any], dict[Any, Any]]:
        """Return the first `beams` for `partial_decode_beams`, and its two caches."""
        return [EMPTY_START_BEAM], {}, {}

    def partial_decode_beams(
        self,
        logits: Array,
        cached_lm_scores: dict[Any, Any],
        cached_p_lm_scores: dict[Any, Any],
        beams: list[Beam],
        processed_frames: int,
        beam_width: int = DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = DEFAULT_PRUNE_LOGP,
        token_min_logp: float = DEFAULT_MIN_TOKEN_LOGP,
        prune_history: bool = DEFAULT_PRUNE_BEAMS,
        hotword_scorer: HotwordScorer | None = None,
        force_next_word: bool = False,
        is_end: bool = False,
    ) -> list[LMBeam]:
        """Decode the next chunk. Return the best beam, or all beams if the last word ends.

        Args:
            cached_lm_scores, cached_p_lm_scores: ignored.
            beams: from `get_starting_state`, or from the call for the previous chunk.
            processed_frames: the number of frames before this chunk.
            hotword_scorer: from `HotwordScorer.build_scorer`.
            force_next_word, is_end: whether the last word ends with this chunk.
            The others are as for `decode_beams`.

        Example:
            beams, *caches = decoder.get_starting_state()
            beams = decoder.partial_decode_beams(logits[:50], *caches, beams, 0)
            beams = decoder.partial_decode_beams(logits[50:], *caches, beams, 50, is_end=True)
        """
        chunk = self._translator.to_log_probabilities(logits)
        count_frames(PLUGIN, [len(chunk)])
        scorer = hotword_scorer or HotwordScorer.build_scorer()
        parameters = SearchParameters(beam_width, beam_prune_logp, token_min_logp, scorer)
        state = resume_stream(self._translator, beams, processed_frames, parameters)
        if force_next_word or is_end:
            return state.finalize(chunk, prune_history)
        return [state.advance(chunk)]

    def reset_params(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        lm_score_boundary: bool | None = None,
    ) -> None:
        """Set each LM weight that is not None. The arguments are as for `build_ctcdecoder`."""
        weights = {"alpha": alpha, "beta": beta, "unk_score_offset": unk_score_offset}
        weights |= {"score_boundary": lm_score_boundary}
        if self._language_model is not None:
            self._language_model.reset_params(
                **{name: value for name, value in weights.items() if value is not None}
            )

    def cleanup(self) -> None:
        """Do nothing: a decoder's entry in `model_container` is freed with the decoder."""

    @classmethod
    def clear_class_models(cls) -> None:
        """Do nothing, like `cleanup`."""

    def save_to_dir(self, filepath: FilePath) -> None:
        """Write `alphabet.json` and `language_model/` to `filepath`, in pyctcdecode's format."""
        Path(filepath).mkdir(parents=True, exist_ok=True)
        if self._language_model is not None:
            self._language_model.save_to_dir(Path(filepath, LM_DIRECTORY_NAME))
        write_text(Path(filepath, self._ALPHABET_SERIALIZED_FILENAME), self._alphabet.dumps())

    @classmethod
    def parse_directory_contents(cls, filepath: FilePath) -> dict[str, Any]:
        """Return the paths of the alphabet and of the LM directory (or None) in `filepath`."""
        alphabet, lm = (
            Path(filepath, cls._ALPHABET_SERIALIZED_FILENAME),
            Path(filepath, LM_DIRECTORY_NAME),
        )
        if not alphabet.exists():
            raise ValueError(f"{filepath} is not a saved decoder: it has no {alphabet.name}")
        return {"alphabet": str(alphabet), "language_model": str(lm) if lm.exists() else None}

    @classmethod
    def load_from_dir(
        cls, filepath: FilePath, unigram_encoding: str | None = None
    ) -> "BeamSearchDecoderCTC":
        """Load the directory `filepath`, written by fltop's or pyctcdecode's `save_to_dir`.

        The default `unigram_encoding` is UTF-8.
        """
        alphabet_path, lm_directory = cls.parse_directory_contents(filepath).values()
        text = read_text(alphabet_path)
        try:
            alphabet = Alphabet.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{alphabet_path} is damaged: {error}") from None
        return cls(
            alphabet, lm_directory and LanguageModel.load_from_dir(lm_directory, unigram_encoding)
        )

    @classmethod
    def load_from_hf_hub(
        cls, model_id: str, cache_dir: FilePath | None = None, **kwargs: Any
    ) -> "BeamSearchDecoderCTC":
        """Download only the decoder's files of a model on the hub, and load them.

        Args:
            model_id: the model's name.
            cache_dir, **kwargs: such as `revision` and `token`, for `snapshot_download`.
        """
        files = cls._ALPHABET_SERIALIZED_FILENAME, f"{LM_DIRECTORY_NAME}/*"
        directory = resolve_model_directory(
            model_id, files, cache_dir=cache_dir, **select_keys(kwargs, _HUB_OPTIONS)
        )
        return cls.load_from_dir(directory, kwargs.get("unigram_encoding"))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: FilePath,
        kenlm_model_path: FilePath | None = None,
        *,
        language: str | None = None,
        blank: str | None = None,
        **weights: Any,
    ) -> "BeamSearchDecoderCTC":
        """Make a decoder for any Hugging Face CTC model. pyctcdecode has no such call.

        Args:
            name_or_folder: the model's name on the hub, or its directory.
            kenlm_model_path: the default is the model's `language_model/`, if it has one.
            language, blank: as for `fltop.Decoder.from_pretrained`.
            **weights: as for `reset_params`.

        Example:
            decoder = BeamSearchDecoderCTC.from_pretrained(name, "lm.arpa", alpha=0.7)
            pipe = transformers.pipeline("automatic-speech-recognition", name, decoder=decoder)
        """
        pretrained = read_pretrained_tokens(name_or_folder, language)
        tokens = load_tokens(
            pretrained.output_names, blank or pretrained.blank, pretrained.separator
        )
        lm = None if kenlm_model_path is None else LanguageModel(kenlm_model_path)
        if lm is None and (directory := find_lm_directory(name_or_folder)):
            lm = LanguageModel.load_from_dir(directory)
        decoder = cls(Alphabet.from_tokens(tokens), lm)
        decoder.reset_params(**weights)
        return decoder


def build_ctcdecoder(
    labels: Iterable[str],
    kenlm_model_path: FilePath | None = None,
    unigrams: Collection[str] | None = None,
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
    unk_score_offset: float = DEFAULT_UNK_LOGP_OFFSET,
    lm_score_boundary: bool = DEFAULT_SCORE_LM_BOUNDARY,
) -> BeamSearchDecoderCTC:
    """Build a decoder as pyctcdecode's function of this name does.

    Args:
        labels: one for each column of the logits. If none is a blank, the last column is.
        kenlm_model_path: an ARPA file or a KenLM binary of words.
        unigrams: the in-vocabulary words. The default is the LM's whole vocabulary.
        alpha: multiplies the natural logarithm of each word's probability.
        beta: is added for each word.
        unk_score_offset: lower values yield fewer unknown words.
        lm_score_boundary: whether the logits are a whole sentence, whose start and end are scored.

    Example:
        decoder = build_ctcdecoder(labels, "lm.arpa", alpha=0.5, beta=1.0)
        text = decoder.decode(logits)
    """
    alphabet = Alphabet.build_alphabet(labels)
    if kenlm_model_path is None:
        return BeamSearchDecoderCTC(alphabet)
    lm = LanguageModel(kenlm_model_path, unigrams, alpha, beta, unk_score_offset, lm_score_boundary)
    return BeamSearchDecoderCTC(alphabet, lm)
