import gzip
import importlib
import inspect
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fltop
from fltop import pyctcdecode as plugin
from fltop.evaluation.wer import count_errors
from fltop.files.hub import resolve_model_directory
from fltop.pyctcdecode.kenlm import Model
from public_names import list_missing_names
from reference import BackoffLM

pytestmark = pytest.mark.peer

LETTERS = ["", " ", "a", "b"]
WIDE_BEAM = {"beam_width": 5000, "beam_prune_logp": -1000.0, "token_min_logp": -30.0}


@pytest.fixture(scope="module")
def stock():
    return importlib.import_module("pyctcdecode")


def list_defaults(function):
    return [
        (parameter.name, parameter.default)
        for parameter in inspect.signature(function).parameters.values()
    ]


def test_signatures_and_constants_match_stock(stock):
    assert list_defaults(plugin.build_ctcdecoder) == list_defaults(stock.build_ctcdecoder)
    assert list_defaults(plugin.LanguageModel) == list_defaults(stock.LanguageModel)
    scorers = plugin.language_model.HotwordScorer, stock.language_model.HotwordScorer
    assert list_defaults(scorers[0]) == list_defaults(scorers[1])
    for class_name in "BeamSearchDecoderCTC", "Alphabet":
        for name, method in inspect.getmembers(getattr(stock, class_name), inspect.isroutine):
            if not name.startswith("_"):
                actual = list_defaults(getattr(getattr(plugin, class_name), name))
                assert actual == list_defaults(method), name
    for name in filter(str.isupper, dir(plugin.constants)):
        value = getattr(plugin.constants, name)
        assert getattr(stock.constants, name, value) == pytest.approx(value)


@pytest.mark.parametrize("name", ["", ".alphabet", ".constants", ".decoder", ".language_model"])
def test_module_has_all_public_names_of_stock(name):
    modules = (importlib.import_module(f"{prefix}pyctcdecode{name}") for prefix in ("fltop.", ""))
    assert list_missing_names(*modules) == []


def test_scorers_and_unigram_loader_match_stock(stock, arpa):
    def call_functions(module, kenlm_model):
        unigrams = module.load_unigram_set_from_arpa(arpa)
        lm = module.LanguageModel(kenlm_model, unigrams)
        hotwords = module.HotwordScorer.build_scorer(["THE THEORY", "THEM"], 3.0)
        scorers = lm, module.MultiLanguageModel([lm, lm]), hotwords
        texts = "TH", "THEO", "THEM THE THEME", "XQ", "XQXQXQXQX", "ZZZ"
        scores = [scorer.score_partial_token(text) for scorer in scorers for text in texts]
        matches = [(text in hotwords, hotwords.score(text)) for text in texts]
        return unigrams, lm.serializable_attrs, np.round(scores, 9).tolist(), matches

    kenlm_model = importlib.import_module("kenlm").Model(arpa)
    expected = call_functions(stock.language_model, kenlm_model)
    assert call_functions(plugin.language_model, kenlm_model) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"hotwords": ["2024"]},
        {"hotwords": ["2024", "?!", "ba", "<s>", " "]},
        {"hotwords": ["ba"], "hotword_weight": 1e4},
        {"hotwords": ["aa"], "hotword_weight": -1e4},
        {"beam_width": 10**9},
    ],
)
def test_decode_accepts_what_stock_accepts(stock, options):
    logits = np.log([[1e-9, 1e-9, 0.6, 0.4], [1, 1e-9, 1e-9, 1e-9], [1e-9, 1e-9, 1, 1e-9]])
    actual, expected = (
        package.build_ctcdecoder(LETTERS).decode(logits, **options) for package in (plugin, stock)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("source", "filename"),
    [("small.arpa", "lm.arpa.gz"), ("small.arpa", "lm.gz"), ("small.trie.bin", "lm.klm")],
)
def test_stock_loads_saved_decoder_with_any_lm_filename(
    stock, labels, data, speech, tmp_path, source, filename
):
    content = (data / "lm" / source).read_bytes()
    (tmp_path / filename).write_bytes(gzip.compress(content, 1) if ".gz" in filename else content)
    decoder = plugin.build_ctcdecoder(labels, tmp_path / filename)
    for _ in range(2):
        decoder.save_to_dir(tmp_path / "saved")
    assert stock.BeamSearchDecoderCTC.load_from_dir(str(tmp_path / "saved")).decode(speech[0])


LABELS = ["", " ", "|", "_", "a", "ab", "<pad>", "[PAD]", "<unk>", "[UNK]", "<s>", "▁", "▁a", "##b"]


@given(st.lists(st.sampled_from(LABELS), min_size=1, max_size=6))
def test_build_alphabet_matches_stock(stock, labels):
    def dump_alphabet(package):
        try:
            return package.Alphabet.build_alphabet(labels).dumps()
        except ValueError:
            return None

    assert dump_alphabet(plugin) == dump_alphabet(stock)


@pytest.mark.parametrize("labels", [LETTERS, ["▁a", "▁b", "a", "b"], ["<pad>", "|", "a", "b", ""]])
@pytest.mark.parametrize("boundary", [True, False, None])
@pytest.mark.parametrize("seed", range(3))
def test_scores_of_known_words_match_stock_without_pruning(stock, tmp_path, labels, boundary, seed):
    rng, words = np.random.default_rng(seed), ["a", "b", "ab", "ba", "aba"]
    BackoffLM(rng, words, 2).write(tmp_path / "lm.arpa")
    lm = None if boundary is None else str(tmp_path / "lm.arpa")
    arguments = labels, lm, words, 0.7, 0.4, -10.0, bool(boundary)
    logits = 2 * rng.normal(size=(5, len(plugin.Alphabet.build_alphabet(labels).labels)))
    # After a last space, pyctcdecode scores an empty word as an unknown one.
    logits[-1, :2] -= 200 * (labels[1] in " |")
    logits[-1, 4:] -= 200 * (labels[1] == "|")
    actual, expected = (
        {
            beam[0]: beam[-2:]
            for beam in package.build_ctcdecoder(*arguments).decode_beams(logits, **WIDE_BEAM)
            if beam[0] and beam[-2] > -25 and {*beam[0].split()} <= {*words}
        }
        for package in (plugin, stock)
    )
    assert len(actual) > 5 and actual.keys() == expected.keys()
    for text, scores in actual.items():
        assert scores == pytest.approx(expected[text], abs=2e-3), text


def test_decode_beams_is_close_to_stock_on_real_emissions(stock, labels, arpa, utterances):
    speech, references = (part[:30] for part in utterances("wav2vec2", "dev-other"))
    decoders = [package.build_ctcdecoder(labels, arpa, beta=1.0) for package in (plugin, stock)]
    actual, expected = (
        [decoder.decode_beams(logits)[0] for logits in speech] for decoder in decoders
    )
    errors = [
        count_errors(references, [beam[0] for beam in beams]).errors for beams in (actual, expected)
    ]
    assert errors[0] <= errors[1]
    matching = [
        (beam, stock_beam)
        for beam, stock_beam in zip(actual, expected, strict=True)
        if beam[0] == stock_beam[0]
    ]
    shifts = [
        np.subtract([*dict(beam[2]).values()], [*dict(stock_beam[2]).values()])
        for beam, stock_beam in matching
    ]
    assert len(matching) > 10 and np.abs(np.concatenate(shifts)).mean() < 0.5
    assert np.median([abs(beam[3] - stock_beam[3]) for beam, stock_beam in matching]) < 0.05


@pytest.mark.parametrize("filename", ["small.arpa", "small.trie.bin"])
def test_saved_directories_are_interchangeable_with_stock(
    stock, labels, data, speech, tmp_path, filename
):
    words = Model(data / "lm" / filename).ngrams.list_words()
    arguments = labels, str(data / "lm" / filename), words, 0.3, 2.0, -4.0
    for name, writer, reader in ("a", plugin, stock), ("b", stock, plugin):
        (tmp_path / name).mkdir()
        writer.build_ctcdecoder(*arguments).save_to_dir(str(tmp_path / name))
        loaded = reader.BeamSearchDecoderCTC.load_from_dir(str(tmp_path / name))
        built = reader.build_ctcdecoder(*arguments)
        assert loaded.decode_beams(speech[0])[0][2:] == built.decode_beams(speech[0])[0][2:]


def test_from_pretrained_loads_lm_saved_by_stock(stock, labels, arpa, speech, tmp_path):
    model_directory = resolve_model_directory("facebook/wav2vec2-base-960h", ["*.json"])
    for path in model_directory.glob("*.json"):
        shutil.copy(path, tmp_path)
    assert [*json.loads((tmp_path / "vocab.json").read_text())] == labels
    stock.build_ctcdecoder(labels, arpa, alpha=0.9, beta=2.0).save_to_dir(str(tmp_path))
    weights = {"lm_weight": 0.9 * np.log(10), "word_score": 2}
    for options, expected in [
        ({}, fltop.Decoder(labels, arpa, **weights)),
        ({"word_score": 0}, fltop.Decoder(labels, arpa, lm_weight=weights["lm_weight"])),
        ({"lm": None}, fltop.Decoder(labels)),
        ({"lm": arpa}, fltop.Decoder(labels, arpa)),
    ]:
        decoder = fltop.Decoder.from_pretrained(tmp_path, **options)
        assert decoder.decode_batch(speech) == expected.decode_batch(speech)


@pytest.mark.parametrize(("bos", "eos"), [(True, True), (False, True), (False, False)])
def test_kenlm_substitute_matches_kenlm(arpa, bos, eos):
    actual, expected = Model(arpa), importlib.import_module("kenlm").Model(arpa)
    for sentence in "AND THE OLD MAN SAID", "XYZZY OF THE", "":
        assert actual.score(sentence, bos, eos) == pytest.approx(expected.score(sentence, bos, eos))
        assert actual.perplexity(sentence) == pytest.approx(expected.perplexity(sentence), rel=1e-4)
    assert (actual.path, actual.order) == (expected.path, expected.order)
    assert "THE" in actual and "XYZZY" not in actual
    assert plugin.LanguageModel(expected).unigrams == plugin.LanguageModel(arpa).unigrams
