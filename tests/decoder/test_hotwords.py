"""Hotwords. tests/search compares their scores with the reference."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fltop
from fltop.pruning.emissions import CudaBatch
from fltop.vocabulary.hotwords import resolve_hotword_weights
from problems import SEARCHES, TOKENS
from reference import BackoffLM, make_peaked_emissions

LETTERS = ["-", "|", "c", "a", "t", "k"]
PIECES = ["<blk>", "▁c", "▁k", "a", "t", "at"]
SPELLINGS = {"letters": "c a t |", "pieces": "▁c at"}


def make_emissions_with_competitor(names, frame_tokens, frame, competitor, probability):
    emissions = make_peaked_emissions(names, frame_tokens, 1 - 1e-9)
    emissions[frame, names.index(competitor)] = math.log(probability)
    return emissions


def decode_text(decoder, emissions, hotwords=None):
    return decoder.decode(emissions, hotwords=hotwords)[0].text


@pytest.fixture(params=[(tokens, search) for tokens in TOKENS for search in SEARCHES], ids=str)
def cat_problem(request, tmp_path):
    """A decoder that knows "cat", and emissions for it in which `k` has probability 0.0005."""
    tokens, search = request.param
    names, spelling = LETTERS if tokens == "letters" else PIECES, SPELLINGS[tokens]
    lm = BackoffLM(np.random.default_rng(0), ["cat", "at"], 1)
    lm.ngrams["<unk>",] = lm.ngrams["cat",]
    path = None if search == "no LM" else lm.write(tmp_path / "lm.arpa")
    lexicon = {"cat": [spelling.split()]} if search == "lexicon" else None
    competitor = spelling.split()[0].replace("c", "k")
    emissions = make_emissions_with_competitor(names, spelling, 0, competitor, 0.0005)
    return fltop.Decoder(names, path, lexicon), emissions


def test_hotword_restores_pruned_token(cat_problem):
    decoder, emissions = cat_problem
    assert decode_text(decoder, emissions, {"kat": 7.5}) == "cat"  # ln 0.0005 is -7.6.
    (actual,), (baseline,) = (
        decoder.decode(emissions, hotwords={"KAT": 8}),
        decoder.decode(emissions),
    )
    assert (actual.text, actual.words[0].text) == ("kat", "kat")
    assert actual.score == pytest.approx(baseline.score + 8 + math.log(0.0005), abs=1e-4)


def test_partial_hotword_match_adds_no_score(cat_problem):
    decoder, emissions = cat_problem
    for hotword in "katta", "catta", "cat cat cat":
        assert decoder.decode(emissions, hotwords={hotword: 18})[0].score == pytest.approx(
            decoder.decode(emissions)[0].score, abs=1e-4
        )


def test_partial_hotword_match_does_not_raise_cutoff(cat_problem):
    decoder, emissions = cat_problem
    narrow_beam_decoder = decoder.with_options(beam_threshold=3, hotwords={"katatatata": 1000})
    assert decode_text(narrow_beam_decoder, emissions) == "cat"


def test_hotwords_give_same_result_for_cuda_batch(cat_problem):
    decoder, emissions = cat_problem
    engine = decoder._get_engine({"kat": 8})
    batch = torch.from_numpy(emissions)[None].to("cuda" if torch.cuda.is_available() else "cpu")
    assert engine.decode_validated_batch(
        CudaBatch(batch, None, batch.shape[-1]), 1, engine.results.build_hypotheses
    ) == [decoder.decode(emissions, hotwords={"kat": 8})]


def test_hotword_restores_no_tokens_for_other_words(tmp_path):
    lm = BackoffLM(np.random.default_rng(0), ["kat", "cat", "tact"], 1)
    lm.ngrams |= {("kat",): (-1, 0), ("cat",): (-2, 0)}
    decoder = fltop.Decoder(LETTERS, lm.write(tmp_path / "lm.arpa"), top_n=1, lm_weight=0.5)
    emissions = np.logaddexp(
        make_peaked_emissions(LETTERS, "c a t |") + 0.2, make_peaked_emissions(LETTERS, "k a t |")
    )
    assert decoder.with_options(top_n=2).decode(emissions)[0].text == "kat"
    assert decode_text(decoder, emissions, {"tact": 10}) == decode_text(decoder, emissions) == "cat"
    assert decode_text(decoder, emissions, {"kat": 10}) == "kat"


def test_resolve_hotword_weights_lowers_short_phrases_in_long_list():
    phrases = dict.fromkeys(["on", "\u73af\u5c9b", "lovelace", *map(str, range(996))]) | {"at": 7}
    weights = resolve_hotword_weights(phrases, 7)
    assert [*weights.values()][:3] == pytest.approx([1, 5, 7]) and weights["at"] == 7
    assert resolve_hotword_weights(dict.fromkeys("abcdefghij"), 7)["a"] == 7
    assert resolve_hotword_weights(phrases, -7)["on"] == -7


def test_hotwords_distinguish_homophones_in_lexicon():
    lexicon = {"two": [["T", "UW"]], "too": [["T", "UW"]], "tea": [["T", "IY"]]}
    names = ["<blk>", "T", "UW", "IY"]
    decoder, emissions = (
        fltop.Decoder(names, lexicon=lexicon),
        make_peaked_emissions(names, "T UW T UW"),
    )
    for phrase in "two too", "too two":
        assert decode_text(decoder, emissions, [phrase]) == phrase
    assert decode_text(decoder, emissions, {"two": -1}) == "too too"
    with pytest.raises(ValueError, match="cannot spell 'IT' in the hotword 'tit'"):
        decoder.decode(emissions, hotwords=["tit"])


@pytest.mark.parametrize(
    ("names", "frame_tokens", "competitor", "hotword", "expected"),
    [
        ("<blk> ▁ 你 好 号", "你 好 你", "号", "号你", "你号你"),
        ("<blk> ▁A ▁a b c ,", "▁A b ,", "c", "Ac", "Ac,"),
        ("<blk> ▁A ▁a b c ,", "▁A b ,", "c", "ac", "Ab,"),
        ("<blk> ▁a b c", "▁a b b <blk> b", "c", "ac", "abb"),
    ],
)
def test_hotword_matches_only_at_word_boundaries_and_in_its_case(
    names, frame_tokens, competitor, hotword, expected
):
    emissions = make_emissions_with_competitor(names.split(), frame_tokens, 1, competitor, 0.1)
    assert decode_text(fltop.Decoder(names.split()), emissions, [hotword]) == expected


def test_decode_hotwords_override_decoder_hotwords():
    decoder = pickle.loads(pickle.dumps(fltop.Decoder(LETTERS, hotwords=["kat"], hotword_weight=3)))
    emissions = make_emissions_with_competitor(LETTERS, "c a t", 0, "k", 0.1)
    hotword_lists = [None, [], ["tat"], ("kat",), {"kat": 1}, [" "]] * 20
    with ThreadPoolExecutor(8) as pool:
        texts = list(
            pool.map(lambda hotwords: decode_text(decoder, emissions, hotwords), hotword_lists)
        )
    assert texts == ["kat", "cat", "cat", "kat", "cat", "cat"] * 20
    assert decode_text(decoder.with_options(beam_size=5), emissions) == "kat"
    assert decoder.decode_batch([emissions], hotwords=[])[0][0].text == "cat"


@pytest.mark.parametrize("hotword", ["Cat", "CAT,", "Dr. Cat"])
def test_hotword_matches_lexicon_word_ignoring_case_and_punctuation(hotword):
    lexicon = {"!SIL": [["t", "|"]], "cat": [[*"cat|"]], "dr": [["k", "|"]]}
    decoder = fltop.Decoder(LETTERS, lexicon=lexicon).with_options([hotword], hotword_weight=3)
    best = decoder.decode(make_peaked_emissions(LETTERS, "k | c a t |", 1))[0]
    assert (best.text, best.score) == ("dr cat", pytest.approx(3))
    with pytest.raises(ValueError, match="'beam' is not one of these options"):
        decoder.with_options(beam=3)


def test_hotword_file_accepts_bom_crlf_and_weights(tmp_path):
    path = tmp_path / "hotwords.txt"
    path.write_bytes(b"\xef\xbb\xbfKAT\r\n\r\n  cat  tack :2.5 \r\ntat\t-1\r\nat: 1e1\r\n")
    decoder, emissions = (
        fltop.Decoder(LETTERS),
        make_peaked_emissions(LETTERS, "k a t | c a t | t a c k | t a t | a t", 1),
    )
    actual = decoder.with_options(relative_threshold=0).decode(emissions, hotwords=path)[0]
    assert actual.score == pytest.approx(7 + 2.5 - 1 + 10)
    for line, message in (
        ("cat 5\nkat 2 b", "colon or a tab"),
        ("cat: 2,5", "line 1: expected a weight.*'2,5'"),
    ):
        path.write_text(line)
        with pytest.raises(ValueError, match=message):
            decoder.decode(emissions, hotwords=path)
    with pytest.raises(FileNotFoundError, match="phrases go in a list"):
        decoder.decode(emissions, hotwords="cat")


@pytest.mark.parametrize(
    ("hotwords", "message"),
    [
        (["cab"], "cannot spell 'b' in the hotword 'cab'"),
        ([("cat", 5)], "must be strings"),
        ([["cat"]], "list of phrases"),
        ({"cat": math.inf}, "weight of the hotword 'cat'"),
        ({"cat": "5"}, "weight of the hotword 'cat'"),
        (map(str, range(100_001)), "up to 100,000"),
        (["a" * 4_000_001], "up to 4,000,000"),
    ],
)
def test_decoder_rejects_invalid_hotwords(hotwords, message):
    with pytest.raises(ValueError, match=message):
        fltop.Decoder(LETTERS, hotwords=hotwords)


@pytest.mark.parametrize("has_lexicon", [False, True])
@pytest.mark.parametrize("model", ["wav2vec2", "parakeet"])
def test_hotwords_improve_recall_of_rare_words_in_real_speech(data, utterances, model, has_lexicon):
    batch, references = utterances(model, "dev-other")
    lexicon = data / model / "lexicon.txt" if has_lexicon else None
    paths = data / model / "tokens.txt", data / "lm/3gram-pruned.arpa.gz", lexicon
    decoder, training_text = (
        fltop.Decoder(*paths, lm_weight=0.5),
        (data / "text/train-clean-100.txt"),
    )
    rare_words = sorted(set(" ".join(references).split()) - set(training_text.read_text().split()))
    miss_counts = [
        len(set(rare_words) - {word.text.upper() for (actual,) in results for word in actual.words})
        for results in (decoder.decode_batch(batch, hotwords=words) for words in ([], rare_words))
    ]
    assert miss_counts[1] < 0.7 * miss_counts[0]
