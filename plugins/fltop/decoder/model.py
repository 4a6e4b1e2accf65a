"""The CTC search's engine, and `build_engine`, which creates it from a user's files and options."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fltop.alignment.forced.aligner import ForcedAligner
from fltop.decoder.engine import Engine, find_speech_frames
from fltop.decoder.results import CtcResultBuilder
from fltop.lm import LmSource, load_lm
from fltop.options import (
    DEFAULTS,
    HOTWORD_RESTORE_TOP_N,
    OPTIONS,
    PRUNING_NAMES,
    RESTORE_TOP_N,
    SEARCH_NAMES,
    UNSPACED_LM_WEIGHT,
    DecoderOptions,
    HotwordSource,
    PruningRule,
    select_keys,
    validate_options,
)
from fltop.pruning.sparse_frames import NO_FRAMES
from fltop.runtime.pickles import SourceDigestGuard
from fltop.runtime.validation import WarnOnError, logger
from fltop.search.ctc.context_graph import ContextGraphBuilder
from fltop.search.ctc.driver import CtcSearch
from fltop.search.ctc.model import WEIGHT_NAMES, CompatibilityOptions, SearchModel
from fltop.search.interface import BestPaths
from fltop.vocabulary.hotwords import load_hotwords, resolve_hotword_weights
from fltop.vocabulary.lexicon import is_token_lexicon
from fltop.vocabulary.lexicon_formats import LexiconSource, load_lexicon
from fltop.vocabulary.lm_vocabulary import LmWordMap, build_lm_word_map, build_open_vocabulary
from fltop.vocabulary.normalization import are_unspaced
from fltop.vocabulary.token_formats import TokenSource, load_tokens

__all__ = ["CompatibilityOptions", "CtcEngine", "SearchModel", "build_engine"]

_TYPICAL_BEAM_SIZE = 50  # Of the adaptive beam.


class CtcEngine(Engine):
    """The engine of the CTC search: a model with its options and hotwords."""

    results: CtcResultBuilder

    def __init__(self, model: SearchModel, options: DecoderOptions) -> None:
        warn_on_error = WarnOnError(model.compatibility.torchaudio_compatible)
        super().__init__(model.tokens, options["beam_size"] or _TYPICAL_BEAM_SIZE, warn_on_error)
        self.model, self.options = model, options
        self.results = CtcResultBuilder(model, options)
        self._warns_if_empty = bool(options["warn_if_empty"] and model.lexicon)
        self._context_graph_builder = ContextGraphBuilder(model)
        self._set_hotwords(
            load_hotwords(() if options["hotwords"] is None else options["hotwords"], model.tokens)
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return SourceDigestGuard(), self.model, self.options

    @cached_property
    def aligner(self) -> ForcedAligner:
        return ForcedAligner(self.tokens, self.model.lexicon)

    def with_options(self, overrides: Mapping[str, Any]) -> "CtcEngine":
        """Return a new engine. It shares the model unless `overrides` changes a trie weight."""
        options, model = self.options | validate_options(overrides, SEARCH_NAMES), self.model
        if select_keys(options, WEIGHT_NAMES) != select_keys(self.options, WEIGHT_NAMES):
            model = replace(model, options=options)
        return CtcEngine(model, options)

    def with_hotwords(self, source: HotwordSource) -> "CtcEngine":
        """Return an engine with other hotwords, which shares this one's model and pools."""
        if (hotwords := load_hotwords(source, self.tokens)) == self.options["hotwords"]:
            return self
        engine = object.__new__(CtcEngine)  # `copy.copy` would rebuild it through `__setstate__`.
        vars(engine).update(vars(self))
        engine._set_hotwords(hotwords)
        return engine

    def log_warnings(
        self, search: CtcSearch, paths: BestPaths, names: Sequence[object] | None, first_index: int
    ) -> None:
        if not self._warns_if_empty:
            return
        for index, utterance in enumerate(paths.utterances):
            _, _, word_slice = utterance[0]  # Its best path.
            if word_slice.start == word_slice.stop and (
                search.had_speech
                if paths.sparse is NO_FRAMES  # A stream does not keep its frames.
                else find_speech_frames(paths.sparse, index, self.tokens.separator).any()
            ):
                logger.warning(
                    "utterance %s is empty: no word of the lexicon fits its tokens better than "
                    "blanks; try a higher word_score, or no lexicon",
                    first_index + index if names is None else names[first_index + index],
                )

    def _create_search(self, is_small: bool) -> CtcSearch:
        return CtcSearch(self.model, self.options, is_small)

    def _configure_search(self, search: CtcSearch) -> None:
        super()._configure_search(search)
        search.set_context_graph(self._hotwords.context_graph if self._hotwords else None)

    def _set_hotwords(self, hotwords: dict[str, float | None]) -> None:
        self.options = self.options | {"hotwords": hotwords}
        weights = resolve_hotword_weights(hotwords, self.options["hotword_weight"])
        self._hotwords = self._context_graph_builder.compile_hotwords(weights)
        self.results = self.results.with_hotwords(self._hotwords)
        # Without words or an LM every survivor is usable, so no pruned token is ever restored.
        needs_pruned_tokens = self.model.has_words or self.model.lm is not None
        top_n = HOTWORD_RESTORE_TOP_N if self._hotwords else RESTORE_TOP_N * needs_pruned_tokens
        self.rule = PruningRule(**select_keys(self.options, PRUNING_NAMES), restore_top_n=top_n)


def build_engine(
    token_source: TokenSource,
    lm_source: LmSource | None,
    lexicon_source: LexiconSource | None,
    overrides: Mapping[str, Any],
    compatibility: CompatibilityOptions,
) -> CtcEngine:
    """Load the tokens, the LM and the lexicon. `overrides` replaces the options' defaults."""
    if unknown_names := overrides.keys() - OPTIONS.keys():
        raise TypeError(f"unexpected keyword argument {unknown_names.pop()!r}")
    options = DEFAULTS | validate_options(overrides)
    lm_unit, lm_vocabulary = options["lm_unit"], options["lm_vocabulary"]
    if lm_unit not in (None, "word") and lexicon_source is not None:
        raise ValueError(f"an LM with lm_unit={lm_unit!r} takes no lexicon")
    torchaudio_compatible, lexicon = compatibility.torchaudio_compatible, None
    tokens = load_tokens(
        token_source,
        options["blank"],
        options["separator"],
        options["token_scheme"],
        language=options["language"],
        torchaudio_compatible=torchaudio_compatible,
    )
    if lexicon_source is not None:
        lexicon = load_lexicon(
            lexicon_source, tokens, options["unk_word"], torchaudio_compatible=torchaudio_compatible
        )
        if not torchaudio_compatible and is_token_lexicon(lexicon, tokens):
            lexicon = None
    lm = None if lm_source is None else load_lm(lm_source, lm_vocabulary)
    open_vocabulary = None
    if lm and not lexicon:
        # After a warning `open_vocabulary` stays None, and the LM scores tokens as in torchaudio.
        with WarnOnError(torchaudio_compatible and lm_unit is None):
            open_vocabulary = build_open_vocabulary(tokens, lm, lm_unit, lm_vocabulary)
    if open_vocabulary or torchaudio_compatible:
        lm_word_map = LmWordMap()
    else:
        lm_word_map = build_lm_word_map(tokens, lexicon, lm, lm_unit)
    words = lexicon.words if lexicon else open_vocabulary.texts if open_vocabulary else tokens.names
    if lm and "lm_weight" not in overrides and are_unspaced(words):
        options["lm_weight"] = UNSPACED_LM_WEIGHT
    model = SearchModel(tokens, lexicon, open_vocabulary, lm, options, compatibility, lm_word_map)
    return CtcEngine(model, options)
