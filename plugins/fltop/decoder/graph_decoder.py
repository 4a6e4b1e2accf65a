"""`fltop.GraphDecoder`: decoding through an HLG or another graph, without k2, Kaldi or torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fltop.decoder.engine import Engine
from fltop.decoder.results import GraphResultBuilder, Hypothesis
from fltop.decoder.stream import Stream
from fltop.files.graphs import (
    K2_ARC,
    GraphFile,
    is_openfst,
    read_k2_graph,
    read_openfst,
    read_word_table,
)
from fltop.files.text import FilePath, read_text
from fltop.options import (
    DEFAULTS,
    MAX_WEIGHT,
    OPTIONS,
    PRUNING_NAMES,
    PruningRule,
    expand_signature,
    read_settings,
    select_keys,
    validate_options,
)
from fltop.pruning.emissions import Array
from fltop.runtime.pickles import SourceDigestGuard
from fltop.runtime.validation import RAISE_ON_ERROR, check_number
from fltop.search.graph.driver import (
    GraphSearch,
    GraphSearchConfig,
    OutputLabels,
)
from fltop.search.graph.fst import check_labels, index_graphs
from fltop.search.interface import BestPaths
from fltop.vocabulary.token_formats import TokenSource, load_tokens
from fltop.vocabulary.tokens import Tokens

_TOKEN_OPTIONS = ("blank", "separator", "token_scheme")
GRAPH_OPTIONS = select_keys(OPTIONS, [*PRUNING_NAMES, *_TOKEN_OPTIONS]) | {
    "beam_size": OPTIONS["beam_size"]._replace(
        help="a fixed limit on the graph states per frame; adaptive by default"
    ),
    "beam_threshold": OPTIONS["beam_threshold"]._replace(
        help="a fixed limit on the score gap to the best state; adaptive by default"
    ),
    "lm_weight": OPTIONS["lm_weight"]._replace(help="multiplies the graph's scores"),
}
_MIN_LM_WEIGHT = 1e-20  # Replaces 0, so that `lm_score` can be recovered from the scaled scores.


class GraphEngine(Engine):
    """The engine of the graph search."""

    def __init__(
        self, config: GraphSearchConfig, tokens: Tokens, results: GraphResultBuilder
    ) -> None:
        super().__init__(tokens, config.typical_beam_size, RAISE_ON_ERROR)
        self._config, self.rule, self.results = config, config.rule, results

    def __getstate__(self) -> tuple[Any, ...]:
        return SourceDigestGuard(), self._config, self.tokens, self.results

    def log_warnings(
        self,
        search: GraphSearch,
        paths: BestPaths,
        names: Sequence[object] | None,
        first_index: int,
    ) -> None:
        [text] = self.results.build_best_texts(paths)
        search.log_warnings(first_index if names is None else names[first_index], is_empty=not text)

    def _create_search(self, is_small: bool) -> GraphSearch:
        return GraphSearch(self._config, is_small)


class GraphDecoder:
    """A Viterbi search through a decoding graph, over frames that FLToP has pruned.

    A decoder is thread-safe.

    Example:
        decoder = fltop.GraphDecoder("data/lang_bpe_500/HLG.fst", lm_weight=0.5)
        print(decoder.decode(emissions)[0].text)
    """

    def __init__(
        self,
        path: FilePath,
        words: FilePath | None = None,
        tokens: TokenSource | None = None,
        *,
        settings: FilePath | None = None,
        **options: Any,
    ) -> None:
        """Read the graph and prepare the search. docs/graphs.md says more.

        Args:
            path: a graph that k2 saved (.pt), or one in OpenFst's binary format (.fst).
            words: `word id` lines. The default is the words.txt beside the graph.
            tokens: the model's tokens, if they are not those of the tokens.txt beside the graph.
            settings: a settings file. The other arguments override it.
            **options
        """
        if unknown_names := options.keys() - GRAPH_OPTIONS.keys():
            raise TypeError(f"unexpected keyword argument {unknown_names.pop()!r}")
        stored = {} if settings is None else select_keys(read_settings(settings), GRAPH_OPTIONS)
        resolved = DEFAULTS | validate_options(stored | options)
        check_number("lm_weight", resolved["lm_weight"], 0, MAX_WEIGHT)
        path, lm_weight = Path(path), max(resolved["lm_weight"], _MIN_LM_WEIGHT)
        file = read_openfst(path.read_bytes(), path) if is_openfst(path) else read_k2_graph(path)
        if "aux_labels" not in file.attributes:
            raise ValueError(f"{path} outputs no words: it has no aux_labels")
        arcs = file.arcs.copy()
        with np.errstate(all="ignore"):  # `index_graphs` rejects NaN and +inf.
            arcs.view(K2_ARC)["score"] *= lm_weight
        outputs = OutputLabels(*file.get_output_labels())
        graph = index_graphs(arcs)
        model_tokens = _load_model_tokens(path, tokens, resolved)
        check_labels(graph.max_label, len(model_tokens.names))
        word_table = _load_word_table(path, file, outputs, words)

        config = GraphSearchConfig(
            graph,
            PruningRule(**select_keys(resolved, PRUNING_NAMES)),
            resolved["beam_threshold"],
            resolved["beam_size"],
            lm_weight=lm_weight,
            blank=model_tokens.blank,
            outputs=outputs,
            outputs_tokens=word_table is None,
        )
        lexicon_path = path.with_name("lexicon.txt")
        lexicon_text = read_text(lexicon_path) if word_table and lexicon_path.exists() else ""
        results = GraphResultBuilder(model_tokens, word_table, lexicon_text, lm_weight)
        self._engine = GraphEngine(config, model_tokens, results)

    expand_signature(__init__, GRAPH_OPTIONS)

    @property
    def tokens(self) -> list[str]:
        """The names of the tokens, in the order of the emissions' columns."""
        return list(self._engine.tokens.names)

    def decode(self, emissions: Array) -> list[Hypothesis]:
        """Decode one utterance. As from `Decoder`, the result is a list; it holds the best path.

        Args:
            emissions: (T, V) log-probabilities or logits, as a NumPy array or a torch tensor.

        Example:
            words = decoder.decode(emissions)[0].words
        """
        return self._engine.decode_utterance(emissions, self._engine.results.build_hypotheses)

    def decode_batch(
        self,
        batch: Array | Sequence[Array],
        lengths: Array | None = None,
        threads: int | None = None,
        *,
        names: Sequence[object] | None = None,
    ) -> list[list[Hypothesis]]:
        """Decode many utterances, and return for each what `decode` would.

        Args:
            batch: padded (B, T, V) emissions, or a list of (T, V) ones.
            lengths: the number of frames in each utterance, if there is padding.
            threads: the number of threads. The default is one for each core.
            names: the utterances' names in warnings. The default is their indices.

        Example:
            texts = [hypotheses[0].text for hypotheses in decoder.decode_batch(batch, lengths)]
        """
        build = self._engine.results.build_hypotheses
        return self._engine.decode_batch(batch, lengths, threads, build, names)

    def stream(self, *, endpoint: int | None = None, max_turn: int | None = None) -> Stream:
        """Open an utterance whose frames come in chunks. Any number may be open at once.

        Args:
            endpoint: end a turn after this many blank frames. Its words become final, it appears
                in `Update.turns`, and the graph is entered again. By default no turn ends.
            max_turn: also end a turn after at most this many frames, if possible between words.

        Example:
            stream = decoder.stream()
            final, tail = stream.feed(emissions[:10])
        """
        return Stream(self._engine, endpoint, max_turn)


def _load_model_tokens(
    graph_path: Path, source: TokenSource | None, options: Mapping[str, Any]
) -> Tokens:
    """Load the model's tokens. Blank may be in any column, whereas the graph has it first."""
    default_path = graph_path.with_name("tokens.txt")
    if source is None and not default_path.exists():
        raise ValueError(f"there is no tokens.txt beside {graph_path}; name the model's tokens")
    tokens = load_tokens(source or default_path, *select_keys(options, _TOKEN_OPTIONS).values())
    if default_path.exists() and _list_labels(tokens) != _list_labels(load_tokens(default_path, 0)):
        raise ValueError(f"{graph_path} was built for the tokens of {default_path}, not these")
    return tokens


def _list_labels(tokens: Tokens) -> list[str]:
    """Return the names of all tokens but blank, as a lang dir's tokens.txt spells them."""
    names = tokens.names[: tokens.blank] + tokens.names[tokens.blank + 1 :]
    return [name.replace(" ", "<space>") for name in names]


def _load_word_table(
    graph_path: Path, file: GraphFile, outputs: OutputLabels, source: FilePath | None
) -> dict[int, str] | None:
    """Return the word of each output label, or None for a CTC topology, which outputs tokens."""
    default_path = graph_path.with_name("words.txt")
    # In a lang dir, the topology H.fst lies beside the words.txt of the other graphs.
    if source is None and (file.label_shift or not default_path.exists()):
        input_labels = file.arcs[:, 2].repeat(np.diff(outputs.starts)[:-1])
        if np.array_equal(input_labels + file.label_shift, outputs.labels):
            return None
    if source is None and not (default_path.exists() or file.words):
        raise ValueError(f"there is no words.txt beside {graph_path}; name the graph's words")
    source = source or (None if file.words else default_path)
    word_table = read_word_table(source) if source else file.words or {}
    if missing := set(np.unique(outputs.labels).tolist()) - word_table.keys():
        raise ValueError(
            f"{graph_path} outputs word {min(missing)}, which {source or 'its table'} lacks"
        )
    return word_table
