import numpy as np
import pytest

import fltop
from reference import make_peaked_emissions

TOKENS = ["-", "|", "a", "b"]
WORD, NO_WORD, PAUSE = (
    make_peaked_emissions(TOKENS, labels, 0.9999) for labels in ("a |", "- b -", "- | -")
)


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    path = tmp_path_factory.mktemp("silence") / "lexicon.txt"
    path.write_text("a a |\n")
    return path


def test_decode_warns_about_an_empty_result_only_for_speech(lexicon, caplog):
    decoder = fltop.Decoder(TOKENS, lexicon=lexicon)
    assert [decoder.decode(emissions)[0].text for emissions in (WORD, PAUSE, PAUSE[:0])] == [
        "a",
        "",
        "",
    ]
    assert not caplog.text
    assert decoder.decode(NO_WORD)[0].text == ""
    assert "utterance 0 is empty" in caplog.text


@pytest.mark.parametrize("nbest", [1, 2])
def test_decode_batch_warnings_name_the_empty_utterances(lexicon, caplog, nbest):
    decoder = fltop.Decoder(TOKENS, lexicon=lexicon, nbest=nbest)
    batch = [WORD, PAUSE] * 1000  # Enough for several sub-batches.
    batch[3] = batch[1990] = NO_WORD
    decoder.decode_batch(batch, threads=2)
    assert sorted(record.args[0] for record in caplog.records) == [3, 1990]
    caplog.clear()
    decoder.decode_batch([WORD, NO_WORD], names=["first", "second"])
    assert [record.args[0] for record in caplog.records] == ["second"]
    with pytest.raises(ValueError, match="1 names for 2 utterances"):
        decoder.decode_batch([WORD, NO_WORD], names=["first"])


@pytest.mark.parametrize(("emissions", "warning_count"), [(WORD, 0), (PAUSE, 0), (NO_WORD, 1)])
def test_stream_warns_about_an_empty_result_only_at_finish(
    lexicon, caplog, emissions, warning_count
):
    stream = fltop.Decoder(TOKENS, lexicon=lexicon).stream()
    for chunk in (PAUSE, emissions, PAUSE):
        stream.feed(chunk)
        stream.result()
    assert not caplog.text
    stream.finish()
    assert caplog.text.count("is empty") == warning_count


def test_decode_batch_of_single_words_warns_about_every_empty_result(data, utterances, caplog):
    tokens = data / "wav2vec2/tokens.txt"
    lexicon_free_decoder = fltop.Decoder(tokens)
    words = [
        emissions[word.start : word.end]
        for emissions in utterances("wav2vec2", "test-other")[0]
        for word in lexicon_free_decoder.decode(emissions)[0].words
    ]
    decoder = fltop.Decoder(tokens, lexicon=data / "wav2vec2/lexicon.txt")
    empty_indices = np.flatnonzero(
        [not best.text for [best] in decoder.decode_batch(words)]
    ).tolist()
    assert 0 < len(empty_indices) < len(words) / 100
    assert sorted(record.args[0] for record in caplog.records) == empty_indices
