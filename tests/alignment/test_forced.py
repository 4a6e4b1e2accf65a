"""`Decoder.align_text`. tests/vocabulary/test_tokens.py covers it for each token scheme."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from benchmarks.alignment import align_with_torchaudio
from fltop.alignment.forced import gaps
from reference import make_peaked_emissions

LETTERS = ["-", "|", *"abcdefghijklmnopqrstuvwxyz'"]
WORDS = st.lists(st.text("abcd", min_size=1, max_size=6), min_size=1, max_size=25)


def make_emissions(speech, peak=0.999):
    """Each letter of `speech` takes a frame and a blank. A hyphen is a pause of two frames."""
    return make_peaked_emissions(LETTERS, " - ".join(speech.replace(" ", "|")), peak)


def get_times(words):
    return [(word.start, word.end) for word in words]


@pytest.fixture(scope="module")
def decoder():
    return fltop.Decoder(LETTERS)


@pytest.fixture(scope="module", params=["wav2vec2", "parakeet"])
def recording(request, data, utterances):
    """A decoder, 40 joined utterances, their texts, and the word times of each when alone."""
    decoder = fltop.Decoder(data / request.param / "tokens.txt")
    emissions, texts = (items[:40] for items in utterances(request.param, "test-other"))
    offsets = np.cumsum([0, *map(len, emissions)])
    times = [
        np.array(get_times(decoder.align_text(utterance, text).words)) + offset
        for utterance, text, offset in zip(emissions, texts, offsets, strict=False)
    ]
    return decoder, np.concatenate(emissions), texts, times


@settings(max_examples=150)
@given(WORDS, st.integers(0, 2**32 - 1), st.sampled_from([0.0, 0.05]))
def test_times_equal_those_of_torchaudio(decoder, words, seed, error_rate):
    pytest.importorskip("torchaudio")
    rng, text, frame_tokens = np.random.default_rng(seed), " ".join(words), []
    for token in map(LETTERS.index, text.replace(" ", "|") + "|"):
        is_repeat = frame_tokens[-1:] == [token]
        frame_tokens += [0] * rng.integers(is_repeat, 3) + [token] * rng.integers(1, 4)
    frames = np.arange(len(frame_tokens))
    logits = rng.normal(size=(len(frames), len(LETTERS))).astype("f4")
    logits[frames, frame_tokens] += 10
    errors = frames[rng.random(len(frames)) < error_rate]
    logits[errors, rng.choice([0, 2, 3, 4, 5], len(errors))] += 11
    emissions = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    actual = decoder.align_text(logits, text)
    assert get_times(actual.words) == align_with_torchaudio(emissions, text, LETTERS)


def test_times_on_real_speech_equal_those_of_torchaudio(data, utterances):
    pytest.importorskip("torchaudio")
    decoder, are_equal = fltop.Decoder(data / "wav2vec2/tokens.txt"), []
    for emissions, text in zip(*utterances("wav2vec2", "test-other"), strict=True):
        expected = align_with_torchaudio(emissions, text, decoder.tokens)
        actual = get_times(decoder.align_text(emissions, text).words)
        are_equal += map(tuple.__eq__, actual, expected, strict=True)
    assert np.mean(are_equal) > 0.997


def test_result_keeps_words_and_lines_as_written(decoder):
    text = "\ufeff“It\u2019s a CAFÉ,”\tshe said.\r\n\r\n  'Well-known' — (yes)!\r\n"
    speech = "it's a cafe she said ---well known yes"
    emissions = make_emissions(speech)
    result = decoder.align_text(emissions, text)
    assert [word.text for word in result.words] == text[1:].split()
    assert [(line.text, line.start, line.end, len(line.words)) for line in result.lines] == [
        ("“It\u2019s a CAFÉ,”\tshe said.", 0, 39, 5),
        ("'Well-known' — (yes)!", 48, 75, 3),
    ]
    assert min(line.score for line in result.lines) > 0.99
    assert result.text == "\n".join(line.text for line in result.lines)
    assert pickle.loads(pickle.dumps(result)) == result
    assert b"fltop." not in pickle.dumps(result)
    assert decoder.decode(emissions)[0].lines == []


def test_tokens_and_score_are_those_of_the_path(decoder):
    emissions = make_emissions("the cot sat")
    result, [greedy] = decoder.align_text(emissions, "the cat sat"), decoder.decode(emissions)
    assert [LETTERS[token] for token in result.tokens] == list("the|cat|sat")
    assert result.score == pytest.approx(greedy.score + emissions.min() - emissions.max())
    assert [word.confidence > 0.5 for word in result.words] == [True, False, True]


@pytest.mark.parametrize(
    ("speech", "text", "expected"),
    [
        ("in nineteen ten we met", "In 1910 we met", [(0, 3), (3, 32), (32, 35), (38, 43)]),
        ("a one two b", "a 1 2 b", [(0, 1), (1, 10), (10, 20), (20, 21)]),
        ("--ten men--", "10 men", [(4, 12), (12, 17)]),
        ("go ---ten--- on", "go\n10\non", [(0, 3), (12, 17), (26, 29)]),
        ("page ten---", "page 10.", [(0, 7), (7, 15)]),
    ],
)
def test_unspellable_word_gets_time_between_neighbors(decoder, speech, text, expected):
    result = decoder.align_text(make_emissions(speech), text)
    assert get_times(result.words) == expected
    assert all(line.score > 0.99 for line in result.lines if line.text != "10")


def test_warns_if_most_words_are_unspellable(decoder, caplog):
    result = decoder.align_text(make_emissions("da net"), "да нет")
    assert [word.confidence for word in result.words] == [0, 0]
    assert "cannot spell most words" in caplog.text


@pytest.mark.parametrize("peak", [0.8, 0.999, 1.0])
@pytest.mark.parametrize("extra", ["ox", "the quick brown fox", "lazy dogs jump " * 99 + "up"])
@pytest.mark.parametrize("index", [0, 2, 5])
def test_mismatch_shifts_no_other_word(decoder, peak, extra, index):
    words, count = ["we", "all", "went", "back", "home"], len(extra.split())
    longer = " ".join([*words[:index], extra, *words[index:]])

    emissions = make_emissions(longer, peak)
    expected = decoder.decode(emissions)[0].words
    del expected[index : index + count]
    assert get_times(decoder.align_text(emissions, " ".join(words)).words) == get_times(expected)

    emissions = make_emissions(" ".join(words), peak)
    actual = decoder.align_text(emissions, longer).words
    assert max(word.confidence for word in actual[index : index + count]) < 0.1
    del actual[index : index + count]
    assert get_times(actual) == get_times(decoder.decode(emissions)[0].words)


def test_line_score_counts_untranscribed_speech_only_within_line(decoder):
    emissions = make_emissions("we went quickly back home")
    for text, expected in ("we went back home", [2 / 3]), ("we went\nback home", [1, 1]):
        actual = [line.score for line in decoder.align_text(emissions, text).lines]
        assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_missing_utterances_shift_no_other_word(recording, separator):
    decoder, emissions, texts, times = recording
    kept = [index for index in range(1, 39) if index % 7 and not 20 < index < 26]
    result = decoder.align_text(emissions, separator.join(texts[index] for index in kept))
    expected = np.concatenate([times[index] for index in kept])
    assert np.count_nonzero(abs(get_times(result.words) - expected).max(axis=1) > 1) <= 1


def test_long_untranscribed_speech_shifts_no_word(recording):
    decoder, emissions, texts, times = recording
    for index in range(30, 40):
        result = decoder.align_text(emissions, f"{texts[0]} {texts[index]}")
        assert abs(get_times(result.words) - np.concatenate([times[0], times[index]])).max() <= 1


def test_unspoken_lines_get_low_scores_and_shift_no_other_word(recording, utterances):
    decoder, emissions, texts, times = recording
    unspoken = utterances("wav2vec2", "dev-clean")[1]
    lines = [unspoken[0], *texts[:9], *unspoken[1:60], *texts[9:30], unspoken[60], *texts[30:]]
    result = decoder.align_text(emissions, "\n".join([*lines, unspoken[61]]))
    spoken = [line for line in result.lines if line.text in texts]
    actual = get_times(word for line in spoken for word in line.words)
    assert abs(actual - np.concatenate(times)).max() <= 1
    assert max(line.score for line in result.lines if line.text in unspoken) < 0.1
    assert min(line.score for line in spoken) > 0.3


def test_repeated_recording_aligns_each_repetition(recording, monkeypatch):
    monkeypatch.setattr(gaps, "_MAX_CHUNK_SCORES", 5000)
    decoder, emissions, texts, times = recording
    result = decoder.align_text(np.tile(emissions, (8, 1)), "\n".join(texts * 8))
    expected = [np.concatenate(times) + index * len(emissions) for index in range(8)]
    assert abs(get_times(result.words) - np.concatenate(expected)).max() <= 1


def test_every_segmentation_and_case_of_a_word_matches():
    names = ["<blk>", "▁The", "▁the", "▁t", "he", "▁", "t", "h", "e", "the", ",", "<|en|>"]
    speech = "<|en|> the ▁The , ▁t he ▁ t h e ▁the"
    result = fltop.Decoder(names).align_text(make_peaked_emissions(names, speech), "the " * 5)
    assert get_times(result.words) == [(1, 2), (2, 3), (4, 6), (7, 10), (10, 11)]
    assert min(word.confidence for word in result.words) > 0.9


@pytest.mark.parametrize("mark", ["", "▁"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("「东京」都。", {"「东": (0, 1), "京」": (1, 2), "都。": (3, 4)}),
        ("东京 都", {"东京": (0, 2), "都": (3, 4)}),
        ("东京大都", {"东": (0, 1), "京": (1, 2), "大": (2, 3), "都": (3, 4)}),
    ],
)
def test_chinese_words_are_characters_unless_text_has_spaces(mark, text, expected):
    names = ["<blk>", *(mark + character for character in "东京都大")]
    emissions = make_peaked_emissions(names, f"{mark}东 {mark}京 <blk> {mark}都")
    words = fltop.Decoder(names).align_text(emissions, text).words
    assert {word.text: (word.start, word.end) for word in words} == expected


def test_phoneme_tokens_use_pronunciations_of_lexicon():
    names, lexicon = ["<blk>", "K", "AE", "T", "S"], {"cat": ["K AE T"], "sax": ["S AE K S"]}
    lexicon = {word: [entry.split() for entry in entries] for word, entries in lexicon.items()}
    emissions = make_peaked_emissions(names, "S AE K S <blk> K AE T")
    words = fltop.Decoder(names, lexicon=lexicon).align_text(emissions, "Sax, cat!").words
    assert get_times(words) == [(0, 4), (5, 8)]


@pytest.mark.parametrize(
    "names",
    [
        ["-", "|", "a", "b", "c"],
        ["-", "a", "b", "c", "東"],
        ["<blk>", "▁ab", "▁a", "▁", "a", "b", "bc", "c.", "▁東", "東", "<unk>"],
        ["<blk>", "ab@@", "a", "a@@", "b", "b@@", "bc", "c", "東"],
    ],
)
def test_randomly_edited_text_gives_ordered_times_within_emissions(names):
    decoder, rng = fltop.Decoder(names), np.random.default_rng(0)
    for frame_count in [0, 1, 2, *rng.integers(400, size=150)]:
        emissions = rng.normal(0, 3, (frame_count, len(names)))
        parts = list(decoder.decode(emissions)[0].text)
        for _ in range(rng.integers(6)):
            start, (old, new) = rng.integers(len(parts) + 1), rng.choice([0, 1, 3, 40], 2)
            parts[start : start + old] = rng.choice([*"aab '\n-1.東\u200b"], new)
        result = decoder.align_text(emissions, "".join(parts))
        assert "".join(word.text for word in result.words) == "".join("".join(parts).split())
        times = [0, *np.ravel(get_times(result.words)), frame_count]
        for index in np.flatnonzero(np.diff(times) < 0):  # Only ideographs can share a piece.
            assert index % 2 == 0 and 0 < index < len(times) - 2
            assert "東" in result.text
        assert all(0 <= word.confidence <= 1 for word in result.words)


def test_invalid_arguments_are_rejected(decoder):
    with pytest.raises(TypeError, match="text must be a str, not list"):
        decoder.align_text(make_emissions("a"), ["a"])
    with pytest.raises(ValueError, match="NaN"):
        decoder.align_text(make_emissions("a") * np.nan, "a")
