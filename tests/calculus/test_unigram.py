import numpy as np
import pytest

from fltop.calculus import PAPER, Corpus, Cost, UnigramSweep, Utterance, recommend
from fltop.calculus.trainer import list_pieces


@pytest.fixture(scope="module")
def corpus(timed_utterances):
    return Corpus.from_utterances(timed_utterances, frame_rate=10, keep_sentences=True)


def get_cached_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.rglob("*.model")}


def test_sweep_matches_sentencepiece(corpus, texts, timed_utterances, reference):
    sweep = UnigramSweep(corpus)
    sweep.measure_sizes([40, 200])
    curve = sweep.curve
    assert curve.sizes.tolist() == [len(set(" ".join(texts))) + 3, 40, 200]
    for i, size in enumerate(curve.sizes.tolist()):
        model = reference.train_model(texts, "unigram", size)
        assert list_pieces(sweep.get_model(size)) == list_pieces(model)
        assert (curve.delta[i], curve.theta[i]) == reference.compute_delta_and_theta(model, texts)
        assert curve.unalignable[i] == reference.compute_unalignable_fraction(
            model, timed_utterances, 10
        )


def test_search_minimum_brackets_the_minimum_within_the_supported_sizes(texts):
    corpus = Corpus.from_utterances(map(Utterance, texts), keep_sentences=True)
    sweep, cost = UnigramSweep(corpus), Cost.from_corpus(corpus)
    sweep.search_minimum(cost)
    sizes, best = sweep.curve.sizes, np.argmin(cost.evaluate_curve(sweep.curve))
    assert len(sizes) <= 14
    assert sizes[-1] < corpus.num_distinct_words + 100
    assert sizes[best + 1] / sizes[best - 1] <= 1.3**2


def test_recommend_is_independent_of_repeats_order_and_jobs(timed_utterances):
    original = recommend(timed_utterances, "unigram", max_size=300, jobs=1)
    tripled = recommend(timed_utterances[::-1] * 3, "unigram", max_size=300, jobs=3)
    assert original.size == tripled.size
    np.testing.assert_array_equal(original.curve.delta, tripled.curve.delta)


def test_recommend_selects_a_size_measured_to_be_alignable(timed_utterances, reference):
    advice = recommend(timed_utterances, "unigram", frame_rate=10, max_size=600)
    assert advice.choice.basis == "alignment"
    assert reference.compute_unalignable_fraction(advice.get_model(), timed_utterances, 10) <= 0.001
    below = advice.curve.find_nearest_index(advice.size) - 1
    assert advice.curve.unalignable[below] > 0.001
    assert advice.size / advice.curve.sizes[below] <= 1.05


def test_sweep_resumes_from_its_cache(corpus, tmp_path):
    UnigramSweep(corpus, cache=tmp_path).measure_sizes([40])
    before = get_cached_mtimes(tmp_path)
    UnigramSweep(corpus, cache=tmp_path).measure_sizes([40, 60])
    after = get_cached_mtimes(tmp_path)
    assert (len(before), len(after)) == (1, 2)
    assert before.items() <= after.items()


def test_get_model_retrains_a_corrupt_cache_entry(corpus, tmp_path):
    UnigramSweep(corpus, cache=tmp_path).get_model(40)
    [path] = tmp_path.rglob("*.model")
    original = path.read_bytes()
    path.write_bytes(original[:500])
    assert UnigramSweep(corpus, cache=tmp_path).get_model(40).serialized_model_proto() == original
    assert path.read_bytes() == original


def test_cache_key_depends_on_text_and_options(corpus, timed_utterances, tmp_path):
    UnigramSweep(corpus, cache=tmp_path).get_model(40)
    UnigramSweep(corpus, PAPER, cache=tmp_path).get_model(40)
    UnigramSweep(
        Corpus.from_utterances(timed_utterances[1:], keep_sentences=True), cache=tmp_path
    ).get_model(40)
    assert len(list(tmp_path.rglob("*.model"))) == 3


def test_get_model_trains_on_long_lines(texts):
    corpus = Corpus.from_utterances([Utterance(" ".join(texts))], keep_sentences=True)
    assert len(UnigramSweep(corpus).get_model(100)) == 100
