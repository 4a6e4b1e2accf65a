import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fltop.transcription import TimedWord, Transcript
from fltop.transcription.transcript import (
    format_ctm,
    format_json,
    format_kaldi,
    format_path_and_text,
    format_srt,
    format_vtt,
)

ANY_TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from(" \n\t;<>{-"), min_size=1)


def test_ctm_srt_and_vtt_match_the_expected_text():
    words = [TimedWord("ONE", 0.5, 0.74, 0.9), TimedWord("<unk>", 3599.9, 3600.1, 0.25)]
    transcript = Transcript("talks/my talk.v2.wav", 3600.5, words, channel=2)
    assert format_ctm(transcript) == (
        "my_talk.v2 2 0.50 0.24 ONE 0.900\nmy_talk.v2 2 3599.90 0.20 <unk> 0.250\n"
    )
    assert format_srt(transcript) == (
        "1\n00:00:00,500 --> 00:00:01,500\nONE\n\n"
        "2\n00:59:59,900 --> 01:00:00,500\n\u2039unk\u203a\n\n"
    )
    assert format_vtt(transcript) == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.500\nONE\n\n"
        "00:59:59.900 --> 01:00:00.500\n&lt;unk&gt;\n\n"
    )


def test_text_and_srt_join_chinese_words_without_spaces():
    transcript = Transcript(
        "a.wav", 1, [TimedWord(text, 0, 1, 1, text == "OK") for text in ("你", "好", "OK")]
    )
    assert transcript.text == "你好 OK" and "你好 OK" in format_srt(transcript)


@given(ANY_TEXT, ANY_TEXT)
def test_formatters_sanitize_arbitrary_paths_and_words(name, text):
    transcript = Transcript(f"{name.replace('/', '')}x.wav", 2, [TimedWord(text, 0, 1, 1)])
    (line,) = format_ctm(transcript).encode().decode().splitlines()
    assert len(line.split()) == 6 and not line.startswith(";")
    (line,) = format_path_and_text(transcript).encode().decode().splitlines()
    assert line.count("\t") == 1
    (line,) = format_json(transcript).encode().splitlines()
    assert json.loads(line)["words"][0]["end"] == 1
    _, _, line, _ = format_srt(transcript).encode().decode().splitlines()
    assert not set("<>{}") & set(line)
    _, _, _, line, _ = format_vtt(transcript).encode().decode().splitlines()
    assert not set("<>") & set(line) and len(html.unescape(line)) == len(text)
    assert len(format_kaldi(transcript).encode().decode().splitlines()) == 1


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 50), st.integers(1, 60)), max_size=60))
def test_srt_cues_are_short_ordered_and_contain_every_word(word_specs):
    words, frame = [], 0
    for letter_count, pause, length in word_specs:
        frame += pause + length
        words.append(TimedWord("w" * letter_count, (frame - length) / 50, frame / 50, 1))
    srt = format_srt(Transcript("a.wav", frame / 50, words))
    cues = [block.split("\n") for block in srt.split("\n\n")[:-1]]
    assert " ".join(" ".join(cue[2:]) for cue in cues).split() == [word.text for word in words]
    assert all(len(cue) <= 4 and max(map(len, cue)) <= 42 for cue in cues)
    times = [60_000 * int(m) + int(s + ms) for m, s, ms in re.findall(r":(\d+):(\d+),(\d+)", srt)]
    assert times == sorted(times)
    assert all(0 < end - start <= 7000 for start, end in zip(times[::2], times[1::2], strict=True))


@pytest.mark.parametrize("word_length", [1, 2, 50])
def test_subtitle_lines_count_a_cjk_character_as_two_columns(word_length):
    starts = range(0, 100, word_length)
    words = [
        TimedWord("好" * word_length, i / 20, (i + word_length) / 20, 1, False) for i in starts
    ]
    lines = re.findall("好+", format_srt(Transcript("a.wav", 5, words)))
    assert sum(map(len, lines)) == 100 and max(map(len, lines)) in (20, 21)
