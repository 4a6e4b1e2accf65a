"""Where a job's results go: standard output, one file per utterance, or one file per shard."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tqdm import tqdm

from fltop.corpus.table import DiskTable
from fltop.corpus.utterances import Shard
from fltop.files.atomic import check_writable
from fltop.files.compressed import write_blocks
from fltop.transcription.transcript import Utterance

SUBTITLE_FORMATS = "srt", "vtt"
_COMBINED_FILENAMES = {
    "text": "transcripts.txt",
    "kaldi": "transcripts.txt",
    "json": "transcripts.jsonl",
    "ctm": "transcripts.ctm",
    "cuts": "cuts.jsonl.gz",
}
_SYNC_INTERVAL_SECONDS = 10


class OutputPolicy(NamedTuple):
    """What happens to existing results.

    Attributes:
        settings: the value of each flag that defines the results.
        resume: keep the results that have the same settings and the same utterance.
        overwrite: replace the results that are not kept.
    """

    settings: dict[str, str]
    resume: bool
    overwrite: bool

    def check_overwrite(self, path: Path, old_settings: dict[str, str] | None = None) -> None:
        """Raise unless `path`, a result of `old_settings` that is not kept, may be replaced."""
        if self.overwrite:
            return
        if not self.resume:
            raise ValueError(f"{path} exists; pass --resume or --overwrite, or another --out")
        cause = "it has no record of its settings"
        if old_settings:
            cause = "it is from another recording, segment or transcript"
            for name in sorted(old_settings | self.settings):
                if (old := old_settings.get(name)) != (new := self.settings.get(name)):
                    cause = f"its {name} was {old}, not {new}"
        raise ValueError(f"cannot resume {path}: {cause}; add --overwrite, or use another --out")


class Output(Protocol):
    def register_utterance(self, index: int, utterance: Utterance) -> bool:
        """Expect `utterance`, the job's `index`-th, and return whether it is already finished."""

    def write_result(self, utterance: Utterance, result: Any) -> None: ...

    def finish(self) -> None:
        """Complete the output. This is not called if the job is interrupted."""


def get_file_stem(utterance: Utterance) -> str:
    """Return a name for the output file of `utterance`, which is neither hidden nor a path."""
    stem = Path(utterance.source).stem
    # A recording keeps the white space in its name, which its id cannot.
    keeps_stem = not utterance.is_listed and len(stem) == len(utterance.id)
    return re.sub(r"^\.|[/\\\0]", "_", stem if keeps_stem else utterance.id)


def get_combined_filename(output_format: str, shard: Shard | None = None) -> str:
    infix = f".{shard.number:0{len(str(shard.total))}}-of-{shard.total}." if shard else "."
    return _COMBINED_FILENAMES[output_format].replace(".", infix, 1)


def compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def sort_results(results: Iterable[str], output_format: str) -> Iterator[str]:
    """Yield `results`. CTM lines are sorted by recording, channel and start, as sclite requires."""
    if output_format != "ctm":
        yield from results
        return
    lines = DiskTable[str]()
    for line in (line for result in results for line in result.splitlines(keepends=True)):
        recording_id, channel, start, _ = line.split(" ", 3)
        lines.add(line, sort_key=(f"{recording_id} {channel}".encode(), float(start)))
    yield from lines


class StandardOutput:
    """Prints each result at once. CTM is printed at the end, since it must be sorted."""

    def __init__(self, output_format: str) -> None:
        self._format, self._deferred = output_format, DiskTable[str]()

    def register_utterance(self, index: int, utterance: Utterance) -> bool:
        return False

    def write_result(self, utterance: Utterance, result: str) -> None:
        if self._format == "ctm":
            self._deferred.add(result)
        else:
            with tqdm.external_write_mode():  # The progress bar may be on the same terminal.
                print(result, end="", flush=True)

    def finish(self) -> None:
        for line in sort_results(self._deferred, self._format):
            print(line, end="")


class UtteranceFiles:
    """One file per utterance, which `write_file` writes atomically.

    Each file has a hidden record of its settings and its utterance's digest. The record is empty
    while the file is due to be replaced. Jobs that share `directory` never share a record.
    """

    def __init__(
        self,
        directory: Path,
        suffix: str,
        write_file: Callable[[Path, Any], None],
        policy: OutputPolicy,
    ) -> None:
        self._directory, self._suffix, self._write_file = directory, suffix, write_file
        self._policy = policy
        self.pending_digests = DiskTable[str]()  # By the name of each file that is to be written.

    def register_utterance(self, index: int, utterance: Utterance) -> bool:
        path, digest = self._get_path(utterance), compute_digest(astuple(utterance))
        check_writable(path)
        if os.path.exists(path):
            record = self._read_record(path) if self._policy.resume else [None]
            if record == [self._policy.settings, digest]:
                return True
            if record:
                self._policy.check_overwrite(path, record[0])
            self._write_record(path, "")
        self.pending_digests.add(digest, path.name)
        return False

    def write_result(self, utterance: Utterance, result: Any) -> None:
        path = self._get_path(utterance)
        self._write_record(path, "")
        self._write_file(path, result)
        record = self._policy.settings, self.pending_digests.get(path.name)
        self._write_record(path, json.dumps(record))

    def finish(self) -> None:
        pass

    def _get_path(self, utterance: Utterance) -> Path:
        return self._directory / f"{get_file_stem(utterance)}.{self._suffix}"

    def _get_record_path(self, path: Path) -> Path:
        return self._directory / ".records" / compute_digest(path.name)

    def _read_record(self, path: Path) -> list[Any]:
        """Return `[settings, digest]`, or [] if `path` is unfinished, or [None] if it has none."""
        try:
            return json.loads(self._get_record_path(path).read_bytes())
        except FileNotFoundError:
            return [None]
        except ValueError:
            return []

    def _write_record(self, path: Path, text: str) -> None:
        record_path = self._get_record_path(path)
        record_path.parent.mkdir(exist_ok=True)
        record_path.write_text(text)


class CombinedFile:
    """One file with all results, in the order of the input. It appears only when the job ends.

    Each result is appended to a hidden journal, from which a later job resumes. The journal's
    first line has the job's `settings`, and each other line an utterance's digest and result.
    """

    def __init__(self, path: Path, output_format: str, policy: OutputPolicy) -> None:
        self._path, self._format, self._settings = path, output_format, policy.settings
        self._journal_path = path.with_name(f".{path.name}.journal")
        self._digests, self._results = DiskTable[str](), DiskTable[str]()
        self._journal_size, self._sync_time = 0, 0.0
        check_writable(path)
        if not (path.exists() or self._journal_path.exists()):
            return
        settings = self._read_journal() if policy.resume and self._journal_path.exists() else None
        if settings != self._settings:
            policy.check_overwrite(path if path.exists() else self._journal_path, settings)
            self._results, self._journal_size = DiskTable[str](), 0
        with self._journal_path.open("ab") as journal:
            journal.truncate(self._journal_size)  # Drop the old results, or an incomplete line.

    def register_utterance(self, index: int, utterance: Utterance) -> bool:
        # With a digest in place of the id, an edited segment or transcript is processed again.
        digest = compute_digest(astuple(utterance))
        self._digests.add(digest, utterance.id, (index, 0))
        return self._results.get(digest) is not None

    def write_result(self, utterance: Utterance, result: str) -> None:
        digest = self._digests.get(utterance.id)
        self._append_record([digest, result])
        self._results.add(result, digest)

    def finish(self) -> None:
        if len(self._digests) and all(self._results.get(key) is None for key in self._digests):
            return  # Every utterance failed, which must not replace an earlier output.
        self._append_record(None)  # An empty shard needs a journal too.
        results = filter(None, map(self._results.get, self._digests))
        write_blocks(self._path, (text.encode() for text in sort_results(results, self._format)))

    def _append_record(self, record: list[Any] | None) -> None:
        records = [self._settings] * (not self._journal_size) + [record] * bool(record)
        with self._journal_path.open("ab") as journal:
            for item in records:
                self._journal_size += journal.write(json.dumps(item).encode() + b"\n")
            if time.time() > self._sync_time + _SYNC_INTERVAL_SECONDS:
                journal.flush()
                os.fsync(journal)
                self._sync_time = time.time()

    def _read_journal(self) -> dict[str, str]:
        """Read the results up to the first incomplete line, and return their settings."""
        settings = self._settings
        with self._journal_path.open("rb") as journal, suppress(ValueError, TypeError):
            for line in journal:
                record = json.loads(line if line.endswith(b"\n") else b"")
                if self._journal_size:
                    digest, result = record
                    self._results.add(str(result), str(digest))
                else:
                    settings = dict(record)
                self._journal_size += len(line)
        return settings
