"""Training of an n-gram model with interpolated, modified Kneser-Ney smoothing.

An n-gram's adjusted count `a` is the number of distinct words that precede it. At the highest
order, and after <s>, it is the raw count. With sums over all words that follow the context `h`,

    p(w | h) = (a(h w) - D(a(h w))) / sum a(h .) + backoff(h) * p(w | h without its first word)

where backoff(h) is the probability mass that the discounts `D` and pruning have removed. The
1-grams back off to a uniform distribution. KenLM's lmplz does the same, and gives the same model.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np

from fltop.files.compressed import prefix_errors_with_path, read_lines
from fltop.files.text import FilePath
from fltop.lm.tables import UNKNOWN_ID
from fltop.runtime.process import create_progress_bar
from fltop.runtime.validation import check_count

SPECIAL_WORDS = "<unk>", "<s>", "</s>"
MAX_WORDS = 200_000_000
MAX_TRAINED_ORDER = 20

_BOS_ID, _EOS_ID = 1, 2
# Line breaks delimit the sentences, so sentence markers in the text are dropped.
_SPECIAL_WORD_REPLACEMENTS = {"<UNK>": ["<unk>"], "<s>": [], "</s>": [], "<S>": [], "</S>": []}
_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])
_LINES_PER_BLOCK = 1 << 15


class Corpus(NamedTuple):
    """Training text, as the concatenated word ids of all sentences, each between <s> and </s>.

    Example:
        corpus = read_corpus(["books.txt"])
        lower_case = corpus.replace_words([[word.lower()] for word in corpus.words])
    """

    words: list[str]  # By id. `SPECIAL_WORDS` come first.
    ids: np.ndarray

    def replace_words(self, replacements: Sequence[Sequence[str]]) -> "Corpus":
        """Replace each `words[i]` by the zero or more words of `replacements[i]`.

        `SPECIAL_WORDS` are not replaced. Sentences that become empty are dropped.
        """
        sequences = [[word] for word in SPECIAL_WORDS] + list(replacements[len(SPECIAL_WORDS) :])
        vocabulary = _create_vocabulary(SPECIAL_WORDS)
        flat_ids = np.array([vocabulary[word] for word in chain.from_iterable(sequences)], np.int32)
        lengths = np.array(list(map(len, sequences)), np.int64)
        repeats = lengths[self.ids]
        offsets = np.repeat(lengths.cumsum()[self.ids] - repeats.cumsum(), repeats)
        ids = flat_ids[offsets + np.arange(len(offsets))]
        empty = np.flatnonzero((ids[:-1] == _BOS_ID) & (ids[1:] == _EOS_ID))
        return Corpus(list(vocabulary), np.delete(ids, [empty, empty + 1]))


@dataclass
class _NgramTable:
    """The n-grams of one order, as parallel arrays."""

    contexts: np.ndarray  # The index, in the order below, of the n-gram without its last word.
    suffixes: np.ndarray  # Likewise, without its first word.
    last_words: np.ndarray
    counts: np.ndarray
    is_kept: np.ndarray  # False if pruned.
    probabilities: np.ndarray = field(init=False)
    backoffs: np.ndarray | None = None


def read_corpus(paths: Iterable[FilePath]) -> Corpus:
    """Read `paths`: UTF-8 text with one sentence per line, and whitespace between words.

    Example:
        corpus = read_corpus(["books.txt", "news.txt.gz"])
    """
    # " " and "\n" are placeholders for <s> and </s>, which the text itself may contain.
    vocabulary, ids = _create_vocabulary(["<unk>", " ", "\n"]), array("i")
    with create_progress_bar("reading the text", "lines") as progress:
        for path in paths:
            with prefix_errors_with_path(path):
                for number, line in enumerate(read_lines(path), 1):
                    ids.extend(map(vocabulary.__getitem__, [" ", *_split_line(line, number), "\n"]))
                    if len(ids) > MAX_WORDS:
                        raise ValueError(f"the text has more than {MAX_WORDS:,} words")
                    progress.update()
    corpus = Corpus(list(vocabulary), np.frombuffer(ids, np.int32))
    return corpus.replace_words([_SPECIAL_WORD_REPLACEMENTS.get(w, [w]) for w in corpus.words])


def train_arpa(corpus: Corpus, order: int, prune: Sequence[int] = ()) -> Iterator[bytes]:
    """Train a model, and return the text of its ARPA file in blocks.

    Args:
        corpus: the text. N-grams with <unk> are omitted, so it keeps the score of an unseen word.
        order: the number of words in the longest n-grams.
        prune: by order, omit n-grams with at most this count. The last value also applies to all
            higher orders.

    Example:
        write_blocks("lm.arpa.gz", train_arpa(read_corpus(["text.txt"]), 3, prune=[0, 1]))
    """
    validate_training_options(order, prune)
    if len(corpus.words) == len(SPECIAL_WORDS):
        raise ValueError("the text has no words")
    thresholds = [*prune, *[prune[-1] if prune else 0] * (order - len(prune))]
    tables = list(
        create_progress_bar("counting n-grams", "orders", order, _count_ngrams(corpus, thresholds))
    )
    if tables[0].is_kept.sum() == len(SPECIAL_WORDS):
        raise ValueError(f"no word occurs more than {thresholds[0]} times, so pruning leaves none")
    _estimate_weights(tables)
    return _format_arpa(tables, corpus.words)


def validate_training_options(order: int, prune: Sequence[int]) -> None:
    """Check `order` and `prune` as `train_arpa` does, without having to read a corpus first."""
    check_count("order", order, MAX_TRAINED_ORDER)
    if len(prune) > order or any(lower > higher for lower, higher in pairwise([0, *prune])):
        raise ValueError(
            f"prune takes up to {order} counts that are non-negative and non-decreasing, "
            f"such as 0 1 2, not {' '.join(map(str, prune))}"
        )


def _create_vocabulary(initial_words: Sequence[str]) -> dict[str, int]:
    """Return a mapping of `initial_words` to ids that assigns the next id to each new word."""
    ids = count()
    return defaultdict(ids.__next__, zip(initial_words, ids, strict=False))


def _split_line(line: bytes, line_number: int) -> list[str]:
    try:
        if b"\0" not in line:  # NUL bytes indicate UTF-16.
            return line.decode().split()
    except UnicodeDecodeError:
        pass
    raise ValueError(f"line {line_number} is not UTF-8 text; save it as UTF-8")


def _count_ngrams(corpus: Corpus, thresholds: list[int]) -> Iterator[_NgramTable]:
    """Yield the table of each order. Counts of at most `thresholds[order - 1]` are pruned."""
    ids, vocab_size = corpus.ids, len(corpus.words)
    counts, zeros = np.bincount(ids, minlength=vocab_size), np.zeros(vocab_size, np.int32)
    all_ids = np.arange(vocab_size)
    is_kept = (counts > thresholds[0]) | (all_ids < len(SPECIAL_WORDS))
    counts[[UNKNOWN_ID, _BOS_ID]] = 0
    yield _NgramTable(zeros, zeros, all_ids, counts, is_kept)

    is_kept = is_kept & (all_ids != UNKNOWN_ID)
    ngram_at = ids  # For each position in the corpus: the n-gram that ends there, or -1.
    for threshold in thresholds[1:]:
        ends = np.flatnonzero((ngram_at[:-1] >= 0) & (ids[1:] != _BOS_ID)).astype(np.int32) + 1
        keys = ngram_at[ends - 1].astype(np.int64) * vocab_size + ids[ends]
        keys, indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
        contexts, last_words = (part.astype(np.int32) for part in np.divmod(keys, vocab_size))
        suffixes = np.empty(len(keys), np.int32)
        suffixes[indices] = ngram_at[ends]
        is_kept = (counts > threshold) & is_kept[contexts] & is_kept[suffixes]
        yield _NgramTable(contexts, suffixes, last_words, counts.astype(np.int32), is_kept)
        ngram_at = np.full(len(ids), -1, np.int32)
        ngram_at[ends] = indices


def _estimate_weights(tables: list[_NgramTable]) -> None:
    """Set the log10 `probabilities` and `backoffs` of `tables`."""
    lower_probabilities = np.array([1 / (tables[0].is_kept.sum() - 1)])  # <s> is never predicted.
    for index, table in enumerate(tables):
        adjusted = table.counts
        if index + 1 < len(tables):
            # Only an n-gram that starts with <s> has no predecessors.
            predecessors = np.bincount(tables[index + 1].suffixes, minlength=len(adjusted))
            adjusted = np.where((predecessors > 0) & (adjusted > 0), predecessors, adjusted)
        discounts = _estimate_discounts(adjusted)
        discounted = (adjusted - discounts[np.minimum(adjusted, 3)]) * table.is_kept

        totals = np.bincount(table.contexts, adjusted, len(lower_probabilities)).clip(1)
        backoffs = 1 - np.bincount(table.contexts, discounted, len(totals)) / totals
        backed_off = backoffs[table.contexts] * lower_probabilities[table.suffixes]
        lower_probabilities = discounted / totals[table.contexts] + backed_off
        table.probabilities = np.log10(lower_probabilities).clip(max=0).astype(np.float32)
        if index:
            tables[index - 1].backoffs = np.log10(backoffs).astype(np.float32)
    tables[0].probabilities[_BOS_ID] = 0


def _estimate_discounts(adjusted_counts: np.ndarray) -> np.ndarray:
    """Return Chen and Goodman's discounts for `adjusted_counts` of 0, 1, 2, and 3 or more."""
    histogram = np.bincount(np.minimum(adjusted_counts, 5), minlength=5)
    if histogram[1:4].all():
        counts = np.arange(1, 4)
        ratio = histogram[1] / (histogram[1] + 2 * histogram[2])
        discounts = counts - (counts + 1) * ratio * histogram[2:5] / histogram[1:4]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return _FALLBACK_DISCOUNTS  # The corpus is too small or too regular for an estimate.


def _format_arpa(tables: list[_NgramTable], words: list[str]) -> Iterator[bytes]:
    vocabulary, counts = np.array(words, object), [int(table.is_kept.sum()) for table in tables]
    yield b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % entry for entry in enumerate(counts, 1))
    with create_progress_bar("writing the LM", "n-grams", sum(counts)) as progress:
        for order, table in enumerate(tables, 1):
            yield b"\n\\%d-grams:\n" % order
            kept_rows = np.flatnonzero(table.is_kept)
            for start in range(0, len(kept_rows), _LINES_PER_BLOCK):
                rows = kept_rows[start : start + _LINES_PER_BLOCK]
                yield _format_ngrams(tables[:order], rows, vocabulary).encode()
                progress.update(len(rows))
    yield b"\n\\end\\\n"


def _format_ngrams(tables: list[_NgramTable], rows: np.ndarray, vocabulary: np.ndarray) -> str:
    """Return the ARPA lines of `rows` of the last of `tables`. `vocabulary` maps ids to words."""
    table, columns, contexts = tables[-1], [], rows
    for lower in reversed(tables):
        columns.append(vocabulary[lower.last_words[contexts]])
        contexts = lower.contexts[contexts]
    columns = [table.probabilities[rows], *reversed(columns)]
    template = "%.7g\t" + " ".join(["%s"] * len(tables))
    if table.backoffs is not None:
        columns, template = [*columns, table.backoffs[rows]], template + "\t%.7g"
    fields = zip(*(column.tolist() for column in columns), strict=True)
    return "".join(map(f"{template}\n".__mod__, fields))
