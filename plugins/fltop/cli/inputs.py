"""The inputs of `decode` and `tune`: emission files, their token file and their references."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fltop.evaluation.wer import read_references
from fltop.files.emissions import EMISSION_SUFFIXES, TOKENS_FILENAME, EmissionFile


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("emissions", type=Path, nargs="+", help=".npz, .npy or .pt files, or directories of them")
    add("--tokens", type=Path, help=f"default: {TOKENS_FILENAME} in the emissions' directory")
    add("--lexicon", type=Path, help="`word token token ...` lines")
    add("--lm", type=Path, help="an ARPA file or a KenLM binary")
    add("--threads", type=int, help="default: one per core")


def list_emission_files(paths: Iterable[Path]) -> list[Path]:
    """Return `paths`, with each directory expanded to the emission files in it."""
    files: list[Path] = []
    for path in paths:
        matches = [file for file in path.glob("[!.]*") if file.suffix.lower() in EMISSION_SUFFIXES]
        if path.is_dir() and not matches:
            raise ValueError(f"{path} contains no .npz, .npy or .pt files")
        files += sorted(matches) or [path]
    return files


def find_token_file(emission_paths: list[Path]) -> Path:
    """Return the token file that `fltop emit` wrote next to all of `emission_paths`."""
    first, *others = dict.fromkeys(path.parent / TOKENS_FILENAME for path in emission_paths)
    for path in first, *others:
        if not path.is_file():
            raise ValueError(f"{path} does not exist; pass --tokens")
        if path.read_bytes() != first.read_bytes():
            raise ValueError(f"{first} and {path} differ: the emissions are from different models")
    return first


def index_utterances(
    paths: Iterable[Path],
    catch_errors: Callable[[Path], AbstractContextManager[object]] = nullcontext,
) -> dict[str, EmissionFile]:
    """Map each utterance id in `paths` to its file, which is opened in `catch_errors(path)`."""
    files, utterances = [], dict[str, EmissionFile]()
    for path in paths:
        with catch_errors(path):
            file = EmissionFile(path)
            if invalid_ids := [key for key in file.ids if key.split() != [key]]:
                raise ValueError(f"{path}: the utterance id {invalid_ids[0]!r} is not one word")
            files.append(file)
    for file in files:  # A duplicate id is the fault of no single file, so it is always fatal.
        for key in file.ids:
            if key in utterances:
                raise ValueError(f"{key!r} is in both {utterances[key].path} and {file.path}")
            utterances[key] = file
    return utterances


def load_references(utterance_ids: list[str], path: Path) -> list[str]:
    references = read_references(path)
    if missing := [key for key in utterance_ids if key not in references]:
        raise ValueError(f"{path} lacks {len(missing)} of the utterances, such as {missing[0]!r}")
    return [references[key] for key in utterance_ids]
