import gc
import json
import multiprocessing
import os
import pickle
import shutil
import weakref
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel, build_ctcdecoder
from fltop.pyctcdecode.decoder import Beam
from fltop.pyctcdecode.language_model import (
    AbstractLanguageModel,
    HotwordScorer,
    MultiLanguageModel,
)

LABELS = ["", " ", *"abcot"]
ARPA = r"""\data\
ngram 1=6
ngram 2=1

\1-grams:
-5 <unk> 0
-99 <s> 0
-1 </s> 0
-1 cat 0
-3 cot 0
-1 baba 0

\2-grams:
-0.1 baba cot

\end\
"""


def make_probabilities(text, labels=LABELS):
    """Return one frame per label of `text`. `o/a` is 0.6 and 0.4, `_` a space, `-` blank."""
    rows = np.zeros((len(text.split()), len(labels)))
    for row, frame in zip(rows, text.split(), strict=True):
        columns = [labels.index({"_": " ", "-": ""}.get(name, name)) for name in frame.split("/")]
        row[columns] = [0.6, 0.4] if len(columns) > 1 else 1
    return rows


CAT = make_probabilities("c o/a t")


@pytest.fixture(scope="module")
def lm(scratch_directory):
    (scratch_directory / "lm.arpa").write_text(ARPA)
    return scratch_directory / "lm.arpa"


@pytest.fixture(scope="module")
def decoder(labels, arpa):
    return build_ctcdecoder(labels, arpa)


def assert_beams_equal(actual_beams, expected_beams):
    for beam, expected in zip(actual_beams, expected_beams, strict=True):
        assert (beam.text, beam.text_frames) == (expected.text, expected.text_frames)
        assert beam[-2:] == pytest.approx(expected[-2:], abs=0.01)


def test_decode_beams_returns_scores_in_nats(lm):
    beam = build_ctcdecoder(LABELS, lm, alpha=2, beta=3).decode_beams(
        make_probabilities("- c o/a t t -")
    )[0]
    assert beam[:3] == ("cat", ("cat",), [("cat", (1, 5))])
    assert beam[3:] == pytest.approx((np.log(0.4), np.log(0.4) + 2 * np.log(0.01) + 3))


def test_decode_without_lm_sums_alignments():
    assert build_ctcdecoder(LABELS).decode(make_probabilities("-/a -/a")) == "a"


def test_decode_beams_is_independent_of_input_format(decoder, speech):
    log_probs = torch.from_numpy(speech[0]).log_softmax(-1).numpy()
    expected = decoder.decode_beams(log_probs)[:3]
    shifted = log_probs + np.linspace(-20, 20, len(log_probs))[:, None]
    for logits in (
        np.exp(log_probs),
        shifted,
        torch.tensor(log_probs, requires_grad=True),
        log_probs.tolist(),
    ):
        assert_beams_equal(decoder.decode_beams(logits)[:3], expected)
        assert decoder.decode(logits) == decoder.decode(log_probs)
    assert decoder.decode(log_probs[:0]) == decoder.decode_beams(log_probs[:0])[0].text == ""


def test_decode_batch_matches_decode_with_any_padding(decoder, speech):
    tensors = list(map(torch.from_numpy, speech[:4]))
    padded = torch.nn.utils.rnn.pad_sequence(tensors, True, -100).numpy()
    texts, beams = [*map(decoder.decode, speech[:4])], [*map(decoder.decode_beams, speech[:4])]
    for batch in speech[:4], padded, iter(speech[:4]):
        assert decoder.decode_batch(None, batch) == texts
    for actual, expected in zip(decoder.decode_beams_batch(None, padded), beams, strict=True):
        assert_beams_equal(actual[:3], expected[:3])
    zeros = np.pad(CAT, ((0, 9), (0, 0)))
    assert build_ctcdecoder(LABELS, beta=9).decode_beams(zeros)[0][3] == pytest.approx(np.log(0.6))
    assert decoder.decode_batch(None, []) == []


def test_decoder_can_be_pickled_for_process_pool(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.map(decoder.decode, [CAT]) == decoder.decode_batch(pool, [CAT]) == ["cat"]


def test_weights_change_by_reset_params_and_by_attribute(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    decoder.reset_params(alpha=0.0)
    assert decoder.decode(CAT) == "cot"
    decoder.model_container[decoder._model_key].alpha = 1.0
    assert decoder.decode(CAT) == "cat" and decoder.decode(CAT, token_min_logp=0) == "cot"


def test_unigrams_and_unk_score_offset_penalize_unknown_words(lm):
    assert build_ctcdecoder(LABELS, lm, ["cot", "tot"]).decode(CAT) == "cot"
    assert build_ctcdecoder(LABELS, lm, ["cot"], unk_score_offset=0).decode(CAT) == "cat"
    decoders = [build_ctcdecoder(LABELS, lm, unk_score_offset=offset) for offset in (-20, -10, 0)]
    totals = [decoder.decode_beams(make_probabilities("t o t"))[0].lm_score for decoder in decoders]
    assert np.diff(totals) == pytest.approx([0.5 * np.log(10)] * 2)


def test_hotword_phrase_boosts_each_word(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    unboosted = {beam.text: beam for beam in decoder.decode_beams(CAT)}["cot"]
    beam = decoder.decode_beams(CAT, hotwords=iter(["baba cot"]), hotword_weight=7)[0]
    assert beam[3:] == pytest.approx((unboosted.logit_score, unboosted.lm_score + 7))
    assert decoder.decode(CAT, hotwords=["cot"]) == "cot" and decoder.decode(CAT) == "cat"


def test_decode_beams_prunes_by_score_history_and_width(lm):
    decoder, logits = build_ctcdecoder(LABELS, lm), make_probabilities("c o/a t _ b a b a")
    assert [beam.text for beam in decoder.decode_beams(logits)] == ["cat baba", "cot baba"]
    for limit in {"beam_prune_logp": -1}, {"prune_history": True}, {"beam_width": 1}:
        assert len(decoder.decode_beams(logits, **limit)) == 1


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_lm_start_state_sets_lm_context(lm, case):
    decoder = build_ctcdecoder(map(case, LABELS), lm)
    state = pickle.loads(pickle.dumps(decoder.decode_beams(make_probabilities("b a b a"))[0][1]))
    assert decoder.decode(CAT, lm_start_state=state) == case("cot")
    beam = decoder.decode_beams(CAT, lm_start_state=state)[0]
    assert beam.lm_score - beam.logit_score == pytest.approx(0.5 * np.log(10) * -1.1 + 1.5)
    assert decoder.decode(CAT) == case("cat")


def test_multi_language_model_of_equal_models_matches_single_model(decoder, speech):
    lm = decoder._language_model
    mean_decoder = BeamSearchDecoderCTC(decoder._alphabet, MultiLanguageModel([lm, lm]))
    for logits in speech[:3]:
        assert_beams_equal(mean_decoder.decode_beams(logits)[:1], decoder.decode_beams(logits)[:1])


def test_decode_calls_custom_language_model(lm):
    class PenalizingLM(LanguageModel):
        def score(self, prev_state, word, is_last_word=False):
            score, state = super().score(prev_state, word, is_last_word)
            return score - 9 * (word == "cat"), state

    class UniformLM(AbstractLanguageModel):
        order = 1

        def get_start_state(self):
            return None

        def score(self, prev_state, word, is_last_word=False):
            return -5.0 * (word == "<unk>"), None

    alphabet = Alphabet(LABELS, False)
    assert BeamSearchDecoderCTC(alphabet, PenalizingLM(lm)).decode(CAT) == "cot"
    with pytest.raises(ValueError, match="unigrams"):
        BeamSearchDecoderCTC(alphabet, UniformLM())
    UniformLM.unigrams = ["cat"]
    assert BeamSearchDecoderCTC(alphabet, UniformLM()).decode(CAT) == "cat"


def test_text_frames_split_only_at_spaces():
    labels = ["", " ", "你", "好", "a"]
    beam = build_ctcdecoder(labels).decode_beams(make_probabilities("你 好 _ a 你", labels))[0]
    assert beam.text_frames == [("你好", (0, 2)), ("a你", (3, 5))]


@pytest.mark.parametrize("labels", [["", "_", "a"], ["", " ", "_x", "a@@", "|", "space"]])
def test_decode_outputs_non_bpe_labels_verbatim(labels):
    assert build_ctcdecoder(labels).decode(np.eye(len(labels))) == "".join(labels).strip()


def test_extra_last_column_is_blank_only_if_blank_was_inferred_from_a_label():
    logits = np.eye(5)[[2, 4, 2, 0, 2, 1, 3]]
    decoder = build_ctcdecoder(["<pad>", "|", "a", "b"])
    assert decoder.decode(logits) == decoder.decode_beams(logits)[0].text == "aaa b"
    for labels in ["", "|", "a", "b"], ["|", "a", "b"]:
        with pytest.raises(ValueError, match="5 columns"):
            build_ctcdecoder(labels).decode(logits)


def test_model_container_is_shared_and_does_not_keep_decoders_alive(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    model = weakref.ref(BeamSearchDecoderCTC.model_container[decoder._model_key])
    assert model() is decoder._language_model
    del decoder
    gc.collect()
    gc.collect()  # The first collection frees the key, which releases the model.
    assert model() is None


def decode_in_chunks(decoder, logits, boundaries, **final_options):
    beams, *caches = decoder.get_starting_state()
    for start, stop in pairwise([0, *sorted(boundaries), len(logits) + 1]):
        options = final_options if stop > len(logits) else {}
        beams = decoder.partial_decode_beams(logits[start:stop], *caches, beams, start, **options)
    return beams


@settings(max_examples=20)
@given(st.integers(0, 11), st.lists(st.integers(0, 90), max_size=4))
def test_partial_decode_beams_matches_decode_beams(decoder, speech, index, boundaries):
    expected = decoder.decode_beams(speech[index])
    beams = decode_in_chunks(decoder, speech[index], boundaries, is_end=True)
    assert [(beam.text, beam.text_frames, beam.lm_score) for beam in beams] == [
        (beam.text, [span for _, span in beam.text_frames], beam.lm_score) for beam in expected
    ]
    [partial] = decode_in_chunks(decoder, speech[index], boundaries)
    assert f"{partial.text} {partial.partial_word}".strip() == expected[0].text


@pytest.mark.parametrize("kind", ["lm", "hotwords", "unspaced"])
def test_partial_decode_beams_matches_stream_without_window(
    decoder, labels, speech, monkeypatch, kind
):
    logits, options = np.concatenate(speech), {}
    if kind == "hotwords":
        options["hotword_scorer"] = HotwordScorer.build_scorer(["THE", "DICKIE"], 2)
    if kind == "unspaced":  # Each letter is a Chinese character, and only Y is a space.
        names = {"<pad>": "", "Y": " "}
        decoder = build_ctcdecoder(names.get(x, chr(0x4E00 + i)) for i, x in enumerate(labels))

    def iterate_beams():
        beams, *caches = decoder.get_starting_state()
        for start in range(0, len(logits), 70):
            chunk = logits[start : start + 70]
            beams = decoder.partial_decode_beams(chunk, *caches, beams, start, **options)
            yield beams[0]

    actual = list(iterate_beams())
    monkeypatch.setattr("fltop.pyctcdecode.partial._CONTEXT_WORDS_PER_LM_ORDER", 10**9)
    for beam, expected in zip(actual, iterate_beams(), strict=True):
        # Forced decisions free the beam, so slightly more alignments are summed.
        assert beam.logit_score == pytest.approx(expected.logit_score, rel=0.05)
        lm_part = expected.lm_score - expected.logit_score
        assert beam.lm_score - beam.logit_score == pytest.approx(lm_part, abs=1e-2)
        scores = {"logit_score": expected.logit_score, "lm_score": expected.lm_score}
        assert replace(beam, **scores) == expected
    window = actual[-1].state.stream.result()
    assert len(window.text) < len(actual[-1].text) / 2


def test_partial_decode_beams_resumes_from_earlier_beams(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    [beam] = beams = decode_in_chunks(decoder, make_probabilities("c a t _ c"), [2])
    assert (beam.text, beam.text_frames) == ("cat", [(0, 3)])
    assert (beam.partial_word, beam.partial_frames) == ("c", (4, 5))
    hotword_scorer = HotwordScorer.build_scorer(["cot"])
    for scorer, word in (None, "cat"), (None, "cat"), (hotword_scorer, "cot"):
        [next_beam] = decoder.partial_decode_beams(CAT[1:], {}, {}, beams, 5, hotword_scorer=scorer)
        assert (next_beam.text, next_beam.partial_word, next_beam.partial_frames) == (
            "cat",
            word,
            (4, 7),
        )
    with pytest.raises(ValueError, match="get_starting_state"):
        decoder.partial_decode_beams(CAT, {}, {}, [Beam("cat", "", "", None, [], (0, 0), 0)], 0)


def test_changing_hotwords_keeps_completed_words(lm):
    decoder, hotword_scorer = build_ctcdecoder(LABELS, lm), HotwordScorer.build_scorer(["cot"])
    beams = decode_in_chunks(
        decoder, make_probabilities("c o/a t _ c o/a"), [], hotword_scorer=hotword_scorer
    )
    best = decoder.partial_decode_beams(CAT[2:], {}, {}, beams, 6, is_end=True)[0]
    assert (best.text, best.text_frames) == ("cot cat", [(0, 3), (4, 7)])
    assert best.logit_score == pytest.approx(np.log(0.6 * 0.4))


def test_force_next_word_keeps_lm_context(lm):
    decoder = build_ctcdecoder(LABELS, lm)
    beams = decode_in_chunks(decoder, make_probabilities("b a b a"), [], force_next_word=True)
    beams = decoder.partial_decode_beams(CAT[:1], {}, {}, beams, 4)
    best = decoder.partial_decode_beams(CAT[1:], {}, {}, beams, 5, is_end=True)[0]
    assert (best.text, best.text_frames) == ("baba cot", [(0, 4), (4, 7)])


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (CAT[:, 1:], {}, "6 columns"),
        (CAT[None], {}, "shape"),
        (CAT * np.nan, {}, "NaN"),
        (CAT, {"beam_width": 0}, "beam_width"),
        (CAT, {"beam_prune_logp": 10}, "beam_prune_logp"),
        (CAT, {"token_min_logp": np.nan}, "token_min_logp"),
    ],
)
def test_decode_rejects_invalid_arguments(logits, options, message):
    decoder = build_ctcdecoder(LABELS)
    for decode in decoder.decode, decoder.decode_beams:
        with pytest.raises(ValueError, match=message):
            decode(logits, **options)


@pytest.fixture
def saved_directory(lm, tmp_path):
    build_ctcdecoder(LABELS, lm, ["cot", "baba"], alpha=np.float32(1)).save_to_dir(tmp_path / "a")
    return tmp_path / "a"


def test_load_from_dir_accepts_resaved_directory_with_bom_and_crlf(saved_directory):
    BeamSearchDecoderCTC.load_from_dir(saved_directory).save_to_dir(saved_directory)
    (saved_directory / "language_model/README.md").touch()
    for path in (
        saved_directory / "alphabet.json",
        *(saved_directory / "language_model").glob("[au]*"),
    ):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    lm = BeamSearchDecoderCTC.load_from_dir(saved_directory)._language_model
    assert (lm.unigrams, lm.alpha) == (["baba", "cot"], 1)


def test_load_from_hf_hub_reads_cache(saved_directory, tmp_path):
    model = tmp_path / "models--someone--model"
    shutil.copytree(saved_directory, model / "snapshots" / ("a" * 40))
    (model / "refs").mkdir()
    (model / "refs/main").write_text("a" * 40)
    decoder = BeamSearchDecoderCTC.load_from_hf_hub(
        "someone/model", tmp_path, local_files_only=True
    )
    assert decoder.decode(CAT) == "cot"


class DirectoryCreatingPickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "content",
    [pickle.dumps(DirectoryCreatingPickle()), b"\xff[", b'{"alpha": "x"}', b"[" * 10**5],
    ids=range(4),
)
@pytest.mark.parametrize("name", ["alphabet.json", "attrs.json", "lm.arpa", "other.bin"])
def test_load_from_dir_rejects_corrupt_and_pickled_files(
    saved_directory, monkeypatch, name, content
):
    monkeypatch.chdir(saved_directory)
    (saved_directory / ("" if name == "alphabet.json" else "language_model") / name).write_bytes(
        content
    )
    with pytest.raises(ValueError, match=name):
        BeamSearchDecoderCTC.load_from_dir(saved_directory)
    assert not (saved_directory / "unpickled").exists()


def test_load_from_dir_rejects_nan_weight(saved_directory):
    path = saved_directory / "language_model/attrs.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"beta": float("nan")}))
    with pytest.raises(ValueError, match="json: beta"):
        BeamSearchDecoderCTC.load_from_dir(saved_directory)
