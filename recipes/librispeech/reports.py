"""The contents of icefall's recogs, errs and wer-summary files."""

from collections import Counter
from collections.abc import Iterator

from fltop.evaluation.wer import GAP, ErrorAnalysis, format_alignment


def format_recogs(analysis: ErrorAnalysis) -> Iterator[str]:
    for key, (reference, hypothesis) in analysis.pairs.items():
        yield f"{key}:\tref={reference}"
        yield f"{key}:\thyp={hypothesis}"


def format_errs(analysis: ErrorAnalysis) -> Iterator[str]:
    total = analysis.word_errors
    correct = total.reference_length - total.deletions - total.substitutions
    yield f"%WER = {total.percent:.2f}"
    yield (
        f"Errors: {total.insertions} insertions, {total.deletions} deletions, "
        f"{total.substitutions} substitutions, over {total.reference_length} reference words "
        f"({correct} correct)"
    )

    yield "\nPER-UTT DETAILS: corr or (ref->hyp)"
    for key, alignment in analysis.alignments.items():
        yield f"{key}:\t{format_alignment(alignment)}"

    confusions = [(count, ref, hyp) for (ref, hyp), count in analysis.count_confusions()]
    yield "\nSUBSTITUTIONS: count ref -> hyp"
    yield from (f"{n}   {ref} -> {hyp}" for n, ref, hyp in confusions if GAP not in (ref, hyp))
    yield "\nDELETIONS: count ref"
    yield from (f"{n}   {ref}" for n, ref, hyp in confusions if hyp == GAP)
    yield "\nINSERTIONS: count hyp"
    yield from (f"{n}   {hyp}" for n, ref, hyp in confusions if ref == GAP)

    yield "\nPER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"
    pairs = [pair for alignment in analysis.alignments.values() for pair in alignment]
    correct_counts = Counter(ref for ref, hyp in pairs if ref == hyp)
    reference_counts, hypothesis_counts = (
        Counter(filter(None, s)) for s in zip(*pairs, strict=True)
    )
    error_counts = {
        word: n - 2 * correct_counts[word]
        for word, n in (reference_counts + hypothesis_counts).items()
    }
    for word in sorted(error_counts, key=lambda word: (-error_counts[word], word)):
        yield (
            f"{word}   {correct_counts[word]} {error_counts[word]} "
            f"{reference_counts[word]} {hypothesis_counts[word]}"
        )


def format_wer_summary(wer_by_setting: dict[str, float]) -> Iterator[str]:
    yield "settings\tWER"
    for setting in sorted(wer_by_setting, key=wer_by_setting.__getitem__):
        yield f"{setting}\t{wer_by_setting[setting]:.2f}"
