"""Validating G in OpenFst's text format, since k2 and kaldifst abort on malformed input."""

import re
from pathlib import Path

from fltop.files.graphs import read_word_table

_COST = r"(?:[ \t]+-?(?:[\d.]+(?:e[-+]?\d+)?|Infinity))?[ \t]*"
_ARC_OR_FINAL = re.compile(rf"[ \t]*(?:\d+(?:[ \t]+\d+[ \t]+(\d+)[ \t]+(\d+))?{_COST})?")


def check_grammar(text: str, path: Path, lang_dir: Path) -> None:
    """Raise ValueError unless `text`, read from `path`, is a G over the words of `lang_dir`."""
    words = read_word_table(lang_dir / "words.txt")
    backoff_id = next(index for index, word in words.items() if word == "#0")
    has_arcs = False
    for line_number, line in enumerate(text.split("\n"), 1):
        if not (match := _ARC_OR_FINAL.fullmatch(line)):
            raise ValueError(f"{path}, line {line_number}: not an FST in OpenFst's text format")
        if match[1]:
            has_arcs = True
            input_label, output_label = map(int, match.groups())
            # Only back-off arcs output epsilon. A unigram model has none.
            if input_label > backoff_id or (output_label == 0 and input_label != backoff_id):
                raise ValueError(f"{path} was not made with this lang dir's words.txt")
    if not has_arcs:
        raise ValueError(f"{path} has no arcs")
