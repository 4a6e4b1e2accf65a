#!/usr/bin/env python3
"""Convert subsets in LibriSpeech's layout to lhotse cuts, and a Kaldi-style `text`.

The cuts are shuffled and written in shards. A shard is the unit of work of every later stage, so
an interrupted stage loses little, and can resume with any number of jobs.
"""

import argparse
import random
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import soundfile
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment

from fltop.evaluation.wer import read_references
from fltop.files.text import write_text
from fltop.runtime.process import run_script

SHARD_SIZE = 250
AUDIO_SUFFIXES = (".flac", ".opus", ".wav")


class Utterance(NamedTuple):
    id: str
    text: str
    audio_path: Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("subsets", type=Path, nargs="+", help="such as LibriSpeech/dev-clean")
    parser.add_argument("--sample", type=int, help="sample this many utterances")
    args = parser.parse_args()

    utterance_by_id: dict[str, Utterance] = {}
    for subset in args.subsets:
        for utterance in read_subset(subset):
            # Mini LibriSpeech repeats utterances of the full corpus, which is allowed.
            if (
                first := utterance_by_id.setdefault(utterance.id, utterance)
            ).text != utterance.text:
                raise ValueError(
                    f"{first.audio_path} and {utterance.audio_path} differ, but share an id"
                )
    utterances = sorted(utterance_by_id.values())
    random.Random(0).shuffle(utterances)
    utterances = utterances[: args.sample]

    args.output.mkdir(parents=True, exist_ok=True)
    seconds, checksum = 0.0, 0
    with ThreadPoolExecutor() as pool:
        for shard, start in enumerate(range(0, len(utterances), SHARD_SIZE), 1):
            batch = utterances[start : start + SHARD_SIZE]
            cuts = list(pool.map(make_cut, batch))
            checksum += sum(pool.map(lambda u: zlib.crc32(u.audio_path.read_bytes()), batch))
            seconds += sum(cut.duration for cut in cuts)
            # Not gzipped: gzip's timestamp would change the fingerprint of identical cuts.
            CutSet.from_cuts(cuts).to_file(args.output / f"{shard:04}.jsonl")
    write_text(args.output / "text", "".join(f"{u.id} {u.text}\n" for u in sorted(utterances)))
    # Later stages fingerprint only this directory, so it must change when the audio does.
    write_text(args.output / "audio-checksum", f"{checksum}\n")
    print(f"{len(utterances):,} utterances, {seconds / 3600:.2f} hours")


def read_subset(subset: Path) -> Iterator[Utterance]:
    transcripts = sorted(subset.resolve().glob("*/*/[!.]*.trans.txt"))
    if not transcripts:
        raise ValueError(f"{subset} contains no SPEAKER/CHAPTER/*.trans.txt")
    for path in transcripts:
        audio_paths = {
            file.stem.casefold(): file
            for file in sorted(path.parent.iterdir(), reverse=True)
            if file.suffix.lower() in AUDIO_SUFFIXES
        }
        references = read_references(path)
        if not references:
            raise ValueError(f"{path} contains no transcripts")
        for utterance_id, text in references.items():
            if utterance_id.casefold() not in audio_paths:
                raise ValueError(f"there is no {utterance_id}.flac beside {path}, which lists it")
            if not text:
                raise ValueError(f"{path} has no words for {utterance_id}")
            audio_path = audio_paths[utterance_id.casefold()]
            yield Utterance(audio_path.stem, text.upper(), audio_path)


def make_cut(utterance: Utterance) -> MonoCut:
    utterance_id, text, path = utterance
    try:
        info = soundfile.info(path)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} is corrupt: {error.error_string}") from None
    if info.channels != 1 or info.duration < 0.1:
        raise ValueError(
            f"{path} must be one channel of at least 0.1 s, "
            f"not {info.channels} of {info.duration:.2f} s"
        )
    source = AudioSource("file", [0], str(path))
    recording = Recording(utterance_id, [source], info.samplerate, info.frames, info.duration)
    supervision = SupervisionSegment(
        utterance_id,
        utterance_id,
        0,
        info.duration,
        text=text,
        speaker=utterance_id.split("-")[0],
        language="English",
    )
    return MonoCut(utterance_id, 0, info.duration, 0, [supervision], recording=recording)


if __name__ == "__main__":
    run_script(main)
