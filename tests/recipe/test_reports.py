import reports
from fltop.evaluation.wer import ErrorAnalysis
from score import split_uppercase_words


def test_format_errs_writes_icefalls_sections():
    references = {"a": "THE CAT SAT DOWN", "b": "GO HOME"}
    analysis = ErrorAnalysis(
        references, {"a": "THE BAT MAT DOWN UP", "b": "HOME"}, split_uppercase_words
    )
    errs = "\n".join(reports.format_errs(analysis))
    assert errs.split("\n\n")[:5] == [
        "%WER = 66.67\n"
        "Errors: 1 insertions, 1 deletions, 2 substitutions, over 6 reference words (3 correct)",
        "PER-UTT DETAILS: corr or (ref->hyp)\na:\tTHE (CAT SAT->BAT MAT) DOWN (*->UP)\n"
        "b:\t(GO->*) HOME",
        "SUBSTITUTIONS: count ref -> hyp\n1   CAT -> BAT\n1   SAT -> MAT",
        "DELETIONS: count ref\n1   GO",
        "INSERTIONS: count hyp\n1   UP",
    ]
    assert {"BAT   0 1 0 1", "GO   0 1 1 0", "HOME   1 0 1 1"} < set(errs.splitlines())
