"""Transcripts with word times, and their formats: text, Kaldi, JSON, CTM, SRT, WebVTT and cuts."""

import html
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import PurePath
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fltop.alignment.words import Word
    from fltop.decoder.results import Hypothesis

Seconds = float

# Subtitling conventions for a cue, the text that is displayed at one time.
_MAX_LINE_COLUMNS, _MAX_CUE_LINES = 42, 2
_MIN_CUE_SECONDS, _MAX_CUE_SECONDS, _MAX_PAUSE_SECONDS = 1.0, 7.0, 0.7
# SRT has no escapes, and players parse <unk> as a tag, {...} as a style and --> as a timing.
_SRT_HOMOGLYPHS = str.maketrans("<>{}\\", "\u2039\u203a\uff5b\uff5d\uff3c")
_MIN_SUPERVISION_SECONDS = 0.001  # lhotse rejects a supervision without a duration.


@dataclass(frozen=True, slots=True)
class TimedWord:
    """A word of a transcript, with `start` and `end` in seconds and a `confidence` in [0, 1].

    Example:
        uncertain = [word.text for word in transcript.words if word.confidence < 0.5]
    """

    text: str
    start: Seconds
    end: Seconds
    confidence: float
    follows_space: bool = True  # False for most words in Chinese and Japanese.


@dataclass(frozen=True, slots=True)
class TimedLine:
    """A line of an aligned transcript. `score`, in [0, 1], says how well it matches the audio.

    Example:
        usable = [line for line in transcript.lines if line.score > 0.8]
    """

    text: str
    start: Seconds
    end: Seconds
    score: float
    words: list[TimedWord]


@dataclass(eq=False)
class Utterance:
    """A recording, or a segment of one, as a corpus lists it."""

    id: str
    recording_id: str
    source: str = ""  # A file or a shell command. It is empty if only lhotse can load `cut`.
    is_command: bool = False
    source_channel: int | None = None  # 1-based, or None for the mean of all channels.
    start: Seconds = 0.0
    duration: Seconds | None = None  # None extends to the recording's end, until it has been read.
    text: str | None = None
    speaker: str | None = None
    cut: dict[str, Any] | None = None  # The serialized lhotse cut, with at most one supervision.
    is_listed: bool = True  # False for a recording that was passed directly.
    error: str | None = None  # The reason why the utterance cannot be processed.


@dataclass(frozen=True)
class Transcript:
    """The words of one recording or `utterance`. `path` is empty for an array.

    Times count from the start of the recording. Only an aligned transcript has `lines`.

    Example:
        print(transcript.path, transcript.duration, transcript.text)
    """

    path: str
    duration: Seconds
    words: list[TimedWord]
    channel: int | None = None  # 1-based, or None for the mean of all channels.
    lines: Sequence[TimedLine] = ()
    utterance: Utterance | None = None

    @property
    def text(self) -> str:
        return _join_words(self.words)


def convert_word(
    word: "Word",
    frame_seconds: Seconds,
    duration: Seconds,
    follows_space: bool,
    offset: Seconds = 0.0,
) -> TimedWord:
    """Convert the frames of `word` to seconds, in audio of `duration` that starts at `offset`."""
    start, end = (
        round(offset + min(frame * frame_seconds, duration), 3) for frame in (word.start, word.end)
    )
    return TimedWord(word.text, start, end, round(word.confidence, 4), follows_space)


def build_transcript(
    hypothesis: "Hypothesis",
    frame_seconds: Seconds,
    duration: Seconds,
    path: str = "",
    channel: int | None = None,
    utterance: Utterance | None = None,
) -> Transcript:
    """Convert the words and lines of `hypothesis` to seconds, for audio of `duration`."""
    words, text_offset, start = [], 0, utterance.start if utterance else 0.0
    for word in hypothesis.words:
        index = max(hypothesis.text.find(word.text, text_offset), text_offset)
        words.append(convert_word(word, frame_seconds, duration, index > text_offset, start))
        text_offset = index + len(word.text)
    lines, remaining_words = [], iter(words)
    for line in hypothesis.lines:
        if line_words := list(islice(remaining_words, len(line.words))):
            times = line_words[0].start, line_words[-1].end
            lines.append(TimedLine(line.text, *times, round(line.score, 4), line_words))
    return Transcript(path, duration, words, channel, lines or (), utterance)


def build_utterance_transcript(
    hypothesis: "Hypothesis", frame_seconds: Seconds, utterance: Utterance
) -> Transcript:
    """`build_transcript` for an `utterance` whose duration is known."""
    # A recording in lhotse can have one file for each of its channels.
    cut_channel = (utterance.cut or {}).get("channel")
    channel = cut_channel + 1 if isinstance(cut_channel, int) else utterance.source_channel
    path, duration = "" if utterance.is_command else utterance.source, utterance.duration or 0.0
    return build_transcript(hypothesis, frame_seconds, duration, path, channel, utterance)


def format_text(transcript: Transcript) -> str:
    return transcript.text + "\n"


def format_path_and_text(transcript: Transcript) -> str:
    return f"{replace_unprintable(transcript.path)}\t{replace_unprintable(transcript.text)}\n"


def format_kaldi(transcript: Transcript) -> str:
    return f"{_get_utterance(transcript).id} {replace_unprintable(transcript.text)}".rstrip() + "\n"


def format_json(transcript: Transcript) -> str:
    def select_fields(items: Sequence[object], last_name: str) -> list[dict[str, Any]]:
        names = "text", "start", "end", last_name
        return [{name: getattr(item, name) for name in names} for item in items]

    utterance = _get_utterance(transcript)
    fields = {
        "id": utterance.id,
        "file": transcript.path,
        "start": utterance.start,
        "duration": transcript.duration,
        "text": transcript.text,
        "words": select_fields(transcript.words, "confidence"),
    }
    if transcript.lines:
        fields["lines"] = select_fields(transcript.lines, "score")
    return _format_json_line(fields)


def format_cut(transcript: Transcript) -> str:
    """Return a line of a lhotse manifest. It has one supervision, or one for each of many lines."""
    utterance, words = _get_utterance(transcript), transcript.words
    cut = utterance.cut or {
        "id": utterance.id,
        "start": utterance.start,
        "duration": transcript.duration,
        "channel": 0,
        "type": "MonoCut",
    }
    if "tracks" in cut:
        raise ValueError("--format cuts cannot add supervisions to a MixedCut")
    template: dict[str, Any] = {"id": utterance.id, "recording_id": utterance.recording_id}
    template |= {"channel": cut["channel"]} | (cut.get("supervisions") or [{}])[0]
    template |= {"speaker": utterance.speaker} if utterance.speaker else {}

    score = round(fmean(word.confidence for word in words), 4) if words else 0.0
    lines = transcript.lines or [TimedLine(transcript.text, 0, 0, score, words)]
    supervisions = []
    for number, line in enumerate(lines, 1):
        supervision: dict[str, Any] = template | {"start": 0.0, "duration": cut["duration"]}
        if len(lines) > 1:
            end = min(max(line.end - utterance.start, _MIN_SUPERVISION_SECONDS), cut["duration"])
            start = max(min(line.start - utterance.start, end - _MIN_SUPERVISION_SECONDS), 0.0)
            supervision |= {"start": round(start, 6), "duration": round(end - start, 6)}
            supervision["id"] += f"-{number}"
        # As lhotse defines it, an alignment counts from the recording's start, not from the cut's.
        items = [[w.text, w.start, round(w.end - w.start, 3), w.confidence] for w in line.words]
        alignments = template.get("alignment", {}) if template.get("text") == line.text else {}
        supervision["text"], supervision["alignment"] = line.text, alignments | {"word": items}
        supervision["custom"] = template.get("custom", {}) | {"score": line.score}
        supervisions.append(supervision)
    return _format_json_line(cut | {"supervisions": supervisions})


def _format_json_line(fields: dict[str, Any]) -> str:
    # A path that is not UTF-8 contains surrogates, which can only be written as JSON escapes.
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def format_ctm(transcript: Transcript) -> str:
    recording_id = format_id(_get_utterance(transcript).recording_id)
    channel = transcript.channel or 1
    return "".join(
        f"{recording_id} {channel} {word.start:.2f} {word.end - word.start:.2f} "
        f"{_format_field(word.text)} {word.confidence:.3f}\n"
        for word in transcript.words
    )


def format_srt(transcript: Transcript, first_number: int = 1) -> str:
    return "".join(
        f"{number}\n{timing}\n{text.translate(_SRT_HOMOGLYPHS)}\n\n"
        for number, (timing, text) in enumerate(_format_cues(transcript), first_number)
    )


def format_vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{timing.replace(',', '.')}\n{html.escape(text, quote=False)}\n\n"
        for timing, text in _format_cues(transcript)
    )


FORMATTERS: dict[str, Callable[[Transcript], str]] = {
    "text": format_text,
    "kaldi": format_kaldi,
    "json": format_json,
    "ctm": format_ctm,
    "srt": format_srt,
    "vtt": format_vtt,
    "cuts": format_cut,
}


def format_id(name: str) -> str:
    """Return `name` as one field, without `;`, which starts a comment in CTM."""
    return _format_field(name).replace(";", "_")


def replace_unprintable(text: str) -> str:
    """Replace the control characters, line breaks and undecodable bytes in `text` with `_`."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "_", text)


def _get_utterance(transcript: Transcript) -> Utterance:
    recording_id = format_id(PurePath(transcript.path).stem)
    return transcript.utterance or Utterance(recording_id, recording_id)


def _format_field(text: str) -> str:
    return re.sub(r"\s", "_", replace_unprintable(text))


def _join_words(words: list[TimedWord]) -> str:
    return "".join(" " * word.follows_space + word.text for word in words).removeprefix(" ")


def _format_cues(transcript: Transcript) -> Iterator[tuple[str, str]]:
    """Yield the timing line, in SRT's syntax, and the text of each cue of `transcript`."""
    word_lists = [line.words for line in transcript.lines] or [transcript.words]
    cues = [cue for words in word_lists for cue in _group_into_cues(words)]
    transcript_end = _get_utterance(transcript).start + transcript.duration
    next_starts = [cue[0][0].start for cue in cues[1:]] + [transcript_end]
    for cue, next_start in zip(cues, next_starts, strict=False):
        start = cue[0][0].start
        end = max(cue[-1][-1].end, min(start + _MIN_CUE_SECONDS, next_start))
        yield (
            f"{_format_timestamp(start)} --> {_format_timestamp(end)}",
            "\n".join(replace_unprintable(_join_words(line)) for line in cue),
        )


def _group_into_cues(words: list[TimedWord]) -> list[list[list[TimedWord]]]:
    """Group `words` into lines and the lines into cues, indexed as [cue][line][word]."""
    cues: list[list[list[TimedWord]]] = []
    for word in chain.from_iterable(map(_split_wide_word, words)):
        cue = cues[-1] if cues else []
        fits_line = cue and _count_columns(_join_words([*cue[-1], word])) <= _MAX_LINE_COLUMNS
        if (
            not cue
            or word.start - cue[-1][-1].end >= _MAX_PAUSE_SECONDS
            or word.end - cue[0][0].start > _MAX_CUE_SECONDS
            or (len(cue) == _MAX_CUE_LINES and not fits_line)
        ):
            cues.append([[word]])
        elif fits_line:
            cue[-1].append(word)
        else:
            cue.append([word])
    return cues


def _count_columns(text: str) -> int:
    """Return the display width of `text`: 2 for a CJK character, and 0 for a combining mark."""
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )


def _split_wide_word(word: TimedWord) -> list[TimedWord]:
    """Split a `word` that is wider than a line into parts, which share its duration by width."""
    parts = [""]
    for character in word.text:
        if _count_columns(parts[-1] + character) > _MAX_LINE_COLUMNS:
            parts.append("")
        parts[-1] += character
    if len(parts) == 1:
        return [word]
    columns = list(accumulate(map(_count_columns, parts), initial=0))
    times = [word.start + (word.end - word.start) * column / columns[-1] for column in columns]
    return [
        TimedWord(part, times[i], times[i + 1], word.confidence, word.follows_space and i == 0)
        for i, part in enumerate(parts)
    ]


def _format_timestamp(seconds: Seconds) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return (
        f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
    )
