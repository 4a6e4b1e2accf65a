"""The utterances of recordings, Kaldi data directories and lhotse manifests, and their shards.

Nothing here opens audio or runs a command.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fltop.corpus.table import DiskTable
from fltop.files.compressed import prefix_errors_with_path, read_blocks, read_lines
from fltop.runtime.process import format_error
from fltop.transcription.transcript import Utterance, format_id


class Shard(NamedTuple):
    number: int = 1  # 1-based.
    total: int = 1


def is_corpus(path: Path) -> bool:
    """Return whether `path` is a Kaldi data directory or a lhotse manifest, and not a recording."""
    return os.path.exists(path / "wav.scp") or bool(re.search(r"(?i)\.jsonl?(\.gz)?$", path.name))


def read_utterances(paths: list[Path]) -> Iterator[Utterance]:
    """Yield the utterances of `paths`. One with an invalid entry has an `error`."""
    recording_ids = _assign_recording_ids([path for path in paths if not is_corpus(path)])
    for path in paths:
        if (key := recording_ids.get(path)) is not None:
            error = f"{path} is a directory without wav.scp" if os.path.isdir(path) else None
            yield Utterance(key, key, str(path), is_listed=False, error=error)
            continue
        is_empty = True
        for utterance in _read_kaldi_directory(path) if path.is_dir() else _read_manifest(path):
            is_empty = False
            yield utterance
        if is_empty:
            raise ValueError(f"{path} contains no utterances")


def select_shard(utterances: Iterable[Utterance], shard: Shard) -> Iterator[tuple[int, Utterance]]:
    """Yield the utterances of `shard` with their indices in `utterances`, in reading order.

    That is their own order, but the segments of one command are adjacent, so that it runs once.
    Shards are consecutive ranges of it with equal durations, where unknown ones count as the mean.
    """
    table, first_indices = DiskTable[tuple[int, Utterance]](), DiskTable[int]()
    known_count, known_seconds = 0, 0.0
    for index, utterance in enumerate(utterances):
        first_index = first_indices.add(index, utterance.source) if utterance.is_command else None
        table.add((index, utterance), sort_key=(index if first_index is None else first_index, 0))
        known_count += bool(utterance.duration)
        known_seconds += utterance.duration or 0
    mean_seconds = known_seconds / known_count if known_count else 1.0
    total_seconds, elapsed_seconds = mean_seconds * len(table), 0.0
    for index, utterance in table:
        seconds = utterance.duration or mean_seconds
        shard_index = int(shard.total * (elapsed_seconds + seconds / 2) / total_seconds)
        if min(shard_index + 1, shard.total) == shard.number:
            yield index, utterance
        elapsed_seconds += seconds


def read_kaldi_table(path: Path, is_optional: bool = False) -> DiskTable[tuple[str, str]]:
    """Return the `(key, value)` pair of each `key value` line of `path`, by key."""
    table = DiskTable[tuple[str, str]]()
    if is_optional and not path.exists():
        return table
    with prefix_errors_with_path(path):
        for number, line in enumerate(read_lines(path), 1):
            try:
                key, value, *_ = *line.decode().strip().split(maxsplit=1), "", ""
            except UnicodeDecodeError:
                raise ValueError(f"line {number} is not UTF-8 text; save it as UTF-8") from None
            if key and table.add((key, value), key) not in (None, (key, value)):
                raise ValueError(f"line {number} is a second entry for {key!r}")
    return table


def _assign_recording_ids(paths: list[Path]) -> dict[Path, str]:
    """Map `paths` to their stems or, if stems repeat, to ids such as s1-001 for s1/001.wav."""
    if max(Counter(path.stem for path in set(paths)).values(), default=0) <= 1:
        return {path: format_id(path.stem) for path in paths}
    directories = {path: Path(os.path.abspath(path)).parent for path in paths}
    root = os.path.commonpath(list(directories.values()))
    return {
        path: format_id("-".join([*directory.relative_to(root).parts, path.stem]))
        for path, directory in directories.items()
    }


def _read_kaldi_directory(directory: Path) -> Iterator[Utterance]:
    # lhotse's importer is unsuitable: it runs each command and opens each recording, to get its
    # duration, and one unreadable recording stops it.
    sources = read_kaldi_table(directory / "wav.scp")
    texts, speakers = (read_kaldi_table(directory / name, True) for name in ("text", "utt2spk"))
    has_segments = (directory / "segments").exists()
    for key, value in read_kaldi_table(directory / "segments") if has_segments else sources:
        utterance = Utterance(key, key)
        utterance.text = (texts.get(key) or (key, None))[1]
        utterance.speaker = (speakers.get(key) or (key, None))[1]
        try:
            if has_segments:
                _parse_segment(value, utterance)
            if not (source := (sources.get(utterance.recording_id) or (key, ""))[1]):
                raise ValueError(f"wav.scp has no audio for {utterance.recording_id!r}")
            utterance.source = source.removesuffix("|").rstrip()
            utterance.is_command = source.endswith("|")
        except ValueError as error:
            utterance.error = f"{directory}: {error}"
        yield utterance


def _parse_segment(entry: str, utterance: Utterance) -> None:
    """Copy a `recording start end [channel]` entry to `utterance`. An end of -1 is the file's."""
    with suppress(ValueError):
        recording_id, start_field, end_field, *channel = entry.split()
        start, end = float(start_field), float(end_field)
        is_ordered = 0 <= start < (math.inf if end == -1 else end) and math.isfinite(end)
        if is_ordered and len(channel) <= 1 and all(map(str.isdecimal, channel)):
            utterance.recording_id, utterance.start = recording_id, start
            utterance.duration = None if end == -1 else round(end - start, 6)
            utterance.source_channel = int(channel[0]) + 1 if channel else None
            return
    raise ValueError(f"segments needs `recording start end` with 0 <= start < end, not {entry!r}")


def _read_manifest(path: Path) -> Iterator[Utterance]:
    try:
        from lhotse import Recording
        from lhotse.cut import Cut
        from lhotse.serialization import deserialize_item
    except ModuleNotFoundError as error:
        raise ImportError(f"{error.name} is missing; it comes with the lhotse extra") from None

    # lhotse never gets `path`, because it runs a name that starts with "pipe:" as a command.
    with prefix_errors_with_path(path):
        if ".jsonl" in path.name.lower():
            entries = (json.loads(line) for line in read_lines(path) if line.strip())
        else:
            entries = json.loads(b"".join(read_blocks(path)))
        number = 1
        try:
            for entry in entries:
                item = deserialize_item(entry)
                cut = item.to_cut() if isinstance(item, Recording) else item
                if not isinstance(cut, Cut):
                    raise ValueError(
                        f"it is a {type(cut).__name__}; `lhotse cut simple` combines "
                        "recordings and supervisions into cuts"
                    )
                yield from map(_convert_cut, _split_cut(cut))
                number += 1
        except OSError:
            raise
        except Exception as error:  # lhotse checks its input with assertions, or not at all.
            message = f"entry {number} is no lhotse cut or recording: {format_error(error)}"
            raise ValueError(message) from None


def _split_cut(cut: Any) -> list[Any]:
    """Return a cut for each supervision of `cut`, or all of `cut` if it has no complete ones."""
    supervisions, tolerance = cut.supervisions, 0.01
    if not supervisions or any(
        each.start < -tolerance or each.end > cut.duration + tolerance for each in supervisions
    ):
        return [cut.drop_supervisions()]
    if len(supervisions) > 1:
        return list(cut.trim_to_supervisions(keep_overlapping=False))
    if supervisions[0].duration > cut.duration - tolerance:
        return [cut]
    return [cut.trim_to_supervisions(keep_overlapping=False)[0].with_id(cut.id)]


def _convert_cut(cut: Any) -> Utterance:
    key, recording = "_".join(cut.id.split()), getattr(cut, "recording", None)
    utterance = Utterance(key, key, duration=float(cut.duration), cut=cut.to_dict())
    utterance.text = cut.supervisions[0].text if cut.supervisions else None
    if not (cut.has_recording and 0 < cut.duration < math.inf and cut.start >= 0):
        utterance.duration, utterance.error = None, "the cut has no audio"
    elif recording and not hasattr(cut, "tracks"):
        utterance.recording_id, utterance.start = recording.id, float(cut.start)
        channels = cut.channel if isinstance(cut.channel, list) else [cut.channel]
        for source in [] if recording.transforms else recording.sources:
            is_whole_source = channels == source.channels
            is_one_channel = len(channels) == 1 and channels[0] in source.channels
            if source.type in ("file", "command") and (is_whole_source or is_one_channel):
                utterance.source, utterance.is_command = source.source, source.type == "command"
                if not is_whole_source:
                    utterance.source_channel = source.channels.index(channels[0]) + 1
    return utterance
