"""`recommend`, which runs the whole method, and its result."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from fltop.calculus.bpe import BpeSweep
from fltop.calculus.corpus import Corpus, Utterance, read_utterances
from fltop.calculus.cost import SCALINGS, Choice, Cost, Spread, choose, solve, spread
from fltop.calculus.curve import DEFAULT_MAX_SIZE, Curve, get_num_coefficients
from fltop.calculus.trainer import ICEFALL, TrainerOptions, list_pieces
from fltop.calculus.unigram import UnigramSweep
from fltop.files.atomic import atomic_write
from fltop.files.text import FilePath


@dataclass(frozen=True)
class Advice:
    """A recommended vocabulary size, and the evidence for it. `recommend` returns one.

    Args:
        model_type: "bpe" or "unigram".
        corpus: the counted transcripts.
        curve: the measurements at each size.
        choice: the recommended size, and the reason for it.
        other_choice: the choice under the other paper's scaling of the cost.
        spread: the sensitivity of the size to the cost's weights.
        warnings: messages about anything in the text that may distort the result.
        sweep: the sweep that measured the curve. Its `get_model` returns the model of any size.

    Example:
        advice = recommend("data/train/text")
        print(advice.size, advice.choice.reason)
        advice.save(f"data/lang_bpe_{advice.size}")
    """

    model_type: str
    corpus: Corpus = field(repr=False)
    curve: Curve = field(repr=False)
    choice: Choice
    other_choice: Choice
    spread: Spread = field(repr=False)
    warnings: list[str]
    sweep: BpeSweep | UnigramSweep = field(repr=False)

    @property
    def size(self) -> int:
        return self.choice.size

    def get_model(self) -> SentencePieceProcessor:
        """Return the sentencepiece model of the recommended size, as it was measured."""
        return self.sweep.get_model(self.size)

    def save(self, directory: FilePath, *, overwrite: bool = False) -> None:
        """Write `bpe.model` and `tokens.txt` as icefall does, for either model type.

        Args:
            directory: the output directory. It is created if it is missing.
            overwrite: replace the files if they exist, instead of raising ValueError.
        """
        model_path, tokens_path = check_output_paths(directory, overwrite=overwrite)
        model = self.get_model()
        symbols = [*list_pieces(model), "#0", "#1"]  # The lexicon's disambiguation symbols.
        table = "".join(f"{symbol} {i}\n" for i, symbol in enumerate(symbols))
        Path(directory).mkdir(parents=True, exist_ok=True)
        with atomic_write(model_path) as new_model, atomic_write(tokens_path) as new_tokens:
            new_model.write_bytes(model.serialized_model_proto())
            new_tokens.write_bytes(table.encode())


def check_output_paths(directory: FilePath, *, overwrite: bool) -> list[Path]:
    """Return the paths that `Advice.save` writes in `directory`.

    An existing file is an error unless `overwrite` is set: an acoustic model may depend on it.
    """
    if Path(directory).is_file():
        raise ValueError(f"{directory} is a file, not a directory")
    paths = [Path(directory, "bpe.model"), Path(directory, "tokens.txt")]
    for path in paths:
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists; choose another directory or pass --overwrite")
    return paths


def recommend(
    source: FilePath | Iterable[FilePath | Utterance],
    model_type: str = "bpe",
    *,
    format: str = "auto",
    frame_rate: float | None = None,
    scaling: str = "paper1",
    weights: Sequence[float] = (1, 1, 1),
    fit: str = "poly-exp",
    max_size: int = DEFAULT_MAX_SIZE,
    options: TrainerOptions = ICEFALL,
    seed: int = 0,
    cache: FilePath | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> Advice:
    """Recommend a sentencepiece vocabulary size for a set of transcripts.

    Args:
        source: a file, several files, or `Utterance`s.
        model_type: "bpe" or "unigram". icefall's "BPE" models are unigram.
        format: "text", "kaldi", "lhotse", or "auto", which raises ValueError if it is ambiguous.
        frame_rate: the acoustic model's output frames per second. Sizes that cannot align 99.9% of
            the utterances are then excluded. It needs durations.
        scaling: "paper1" or "paper2", the scales of the cost's terms; see `Cost`.
        weights: the weights of the size, the imbalance and the number of tokens in the cost.
        fit: "poly-exp" or "quadratic", the form of the fitted function; see `Fit`.
        max_size: the largest size to measure.
        options: sentencepiece's training options.
        seed: the seed of the random weights in `Advice.spread`. It does not affect the size.
        cache: a directory that stores trained unigram models. By default none are stored.
        jobs: the number of parallel unigram trainings; by default one per core.
        progress: show progress bars for unigram trainings.

    Example:
        advice = recommend("cuts_train.jsonl.gz", "unigram", frame_rate=25)
        print(advice.size)
    """
    if model_type not in ("bpe", "unigram"):
        raise ValueError(f"the model type must be bpe or unigram, not {model_type!r}")
    get_num_coefficients(fit)  # Reject an invalid name before the sweep.
    utterances = (
        utterance
        for item in ([source] if isinstance(source, str | os.PathLike) else source)
        for utterance in ([item] if isinstance(item, Utterance) else read_utterances(item, format))
    )
    corpus = Corpus.from_utterances(
        utterances, frame_rate=frame_rate, keep_sentences=model_type == "unigram"
    )
    scalings = [scaling, *(other for other in SCALINGS if other != scaling)]
    costs = [Cost.from_corpus(corpus, name, weights) for name in scalings]

    sweep: BpeSweep | UnigramSweep
    if model_type == "bpe":
        sweep = BpeSweep(corpus, options, max_size)
    else:
        sweep = UnigramSweep(corpus, options, cache=cache, jobs=jobs, progress=progress)
        sweep.search_minimum(costs[0], max_size)
    solutions = [solve(sweep.curve, cost, fit) for cost in costs]
    if isinstance(sweep, UnigramSweep):
        # The optima are measured after fitting, so they test the fits on unseen points.
        optima = (solution.find_optimum() for solution in solutions)
        sweep.measure_sizes((n for n in optima if n is not None), "checking the fit")

    curve = sweep.curve
    return Advice(
        model_type,
        corpus,
        curve,
        choice=choose(curve, solutions[0]),
        other_choice=choose(curve, solutions[1]),
        spread=spread(curve, costs[0], fit, seed=seed),
        warnings=list(_generate_warnings(corpus, sweep.characters.rare_pieces)),
        sweep=sweep,
    )


def _generate_warnings(corpus: Corpus, rare_pieces: list[str]) -> Iterator[str]:
    digits = set(filter(str.isdigit, corpus.character_counts))  # Transcripts spell numbers out.
    if digits:
        words = [word for word in corpus.word_counts if not digits.isdisjoint(word)]
        yield (
            f"{len(words):,} distinct words contain digits, such as {words[-1][:40]!r}, and "
            "were counted; if they are utterance ids or times, remove them"
        )
    if rare_pieces:
        yield (
            f"very rare characters take {len(rare_pieces)} of the pieces, which the imbalance "
            f"excludes: {' '.join(map(repr, rare_pieces[:10]))}; consider cleaning the text"
        )
