import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.lm import load_lm
from fltop.lm import training as training_module
from fltop.lm.arpa import read_arpa
from fltop.lm.training import read_corpus, train_arpa

TEXT = "the cat sat\nthe café\n\na cat sat on the mat\n"


def train_from_text(scratch_directory, content, order=3, prune=()):
    (scratch_directory / "text").write_bytes(content)
    return b"".join(train_arpa(read_corpus([scratch_directory / "text"]), order, prune))


@pytest.mark.parametrize(
    ("name", "order", "prune"), [("4gram.arpa.gz", 4, []), ("3gram-pruned.arpa.gz", 3, [0, 1, 2])]
)
def test_train_arpa_matches_lmplz(data, tmp_path, name, order, prune):
    def read_sentences(subset):
        lines = (data / "text" / f"{subset}.txt").read_text().splitlines()
        return [line.split()[1:] for line in lines]

    training = read_sentences("train-clean-100")
    text = train_from_text(tmp_path, "\n".join(map(" ".join, training)).encode(), order, prune)
    with gzip.open(data / "lm" / name) as file:
        assert text.split(b"\n\n", 1)[0] == file.read(200).split(b"\n\n")[0]
    words = list(
        itertools.chain(*([*s, "</s>", "<s>"] for s in training[::9] + read_sentences("dev-clean")))
    )
    actual, expected = (
        lm.score_sentence(lm.get_word_ids(words))
        for lm in (read_arpa([text]), load_lm(data / "lm" / name))
    )
    assert np.abs(actual - expected).max() < 1e-5


@settings(max_examples=60)
@given(
    sentences=st.lists(st.lists(st.sampled_from([*"abcdé", "<unk>"]), max_size=7), max_size=40),
    order=st.integers(1, 6),
    prune=st.lists(st.integers(0, 2), max_size=6).map(sorted),
)
def test_trained_probabilities_sum_to_one_after_any_context(
    scratch_directory, sentences, order, prune
):
    text = "\n".join(["a a a", *map(" ".join, sentences)])
    lm = read_arpa([train_from_text(scratch_directory, text.encode(), order, prune[:order])])
    words = [word for word in lm.list_words() if word != "<s>"]
    for context in [[], ["a"], *sentences[:5]]:
        scores = [lm.score_sentence(lm.get_word_ids([*context, word]))[-2] for word in words]
        assert np.isfinite(scores).all()
        assert (10 ** np.array(scores)).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", " \t\xa0").strip().encode(),
        "".join(f"<s> {line} </s>\n" for line in TEXT.splitlines()).encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["Windows", "old Mac", "white space", "markers", "gzip"],
)
def test_train_arpa_is_independent_of_text_formatting_and_compression(tmp_path, content):
    assert train_from_text(tmp_path, content) == train_from_text(tmp_path, TEXT.encode())


def test_train_arpa_ignores_counts_of_unk(tmp_path):
    text = train_from_text(tmp_path, (TEXT + "the <unk> sat <UNK>\n" * 50).encode())
    lm = read_arpa([text])
    assert text.count(b"<unk>") == 1 and b"\tthe sat" not in text
    assert lm.score_unigrams(lm.get_word_ids(["<unk>", "mat"])).argmin() == 0


@pytest.mark.parametrize(
    ("content", "order", "prune", "message"),
    [
        (b"", 3, [], "no words"),
        (b" \n<s> </s>\n", 3, [], "no words"),
        (TEXT.encode("latin-1"), 3, [], "text: line 2 is not UTF-8"),
        (TEXT.encode("utf-16-le"), 3, [], "text: line 1 is not UTF-8"),
        (gzip.compress(TEXT.encode())[:-9], 3, [], "text: the file is cut off"),
        (b"a b\n" * 50, 3, [], "more than 100 words"),
        (b"a", 0, [], "order must"),
        (b"a", 2, [0, 1, 2], "up to 2 counts"),
        (b"a", 3, [1, 0], "non-negative and non-decreasing"),
        (b"a", 3, [-1], "non-negative and non-decreasing"),
        (b"a b", 3, [1], "pruning leaves none"),
    ],
)
def test_train_arpa_rejects_invalid_text_or_options(
    tmp_path, monkeypatch, content, order, prune, message
):
    monkeypatch.setattr(training_module, "MAX_WORDS", 100)
    with pytest.raises(ValueError, match=message):
        train_from_text(tmp_path, content, order, prune)


@settings(max_examples=100)
@given(content=st.text().map(str.encode) | st.binary())
def test_train_arpa_rejects_any_text_or_keeps_only_its_words(scratch_directory, content):
    try:
        text = train_from_text(scratch_directory, content)
    except ValueError as error:
        assert "no words" in str(error) or "text: " in str(error)
    else:
        assert set(read_arpa([text]).list_words()[3:]) <= set(content.decode("utf-8-sig").split())
