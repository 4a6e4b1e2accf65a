"""`GraphDecoder` and its streams, on graphs in OpenFst's format. tests/k2 has those of k2."""

import itertools
import math
import pickle
import shutil
from pathlib import Path

import kaldifst
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.cli import main
from fltop.evaluation.wer import read_references
from graphs import build_fst, compile_fst, make_random_emissions, make_random_fst
from reference import BackoffLM, make_peaked_emissions

MODELS = ["wav2vec2", "parakeet"]
LETTERS = ["<blk>", "|", "a", "b", "c"]


def write_lang_directory(directory, fst, tokens=LETTERS, words=("one", "two", "three")):
    (directory / "tokens.txt").write_text("\n".join(tokens))
    table = [f"{word} {index}\n" for index, word in enumerate(["<eps>", *words])]
    (directory / "words.txt").write_text("".join(table), encoding="utf-8")
    fst.write(str(directory / "HLG.fst"))
    return directory / "HLG.fst"


def get_word_times(hypothesis):
    return [(word.text, word.start, word.end) for word in hypothesis.words]


def decode_in_chunks(decoder, emissions, chunk_sizes):
    """Return the stream's result, and the number of words that were final before `finish`."""
    stream, final, start = decoder.stream(), [], 0
    for size in itertools.cycle(chunk_sizes):
        update = stream.feed(emissions[start : start + size])
        final, start = final + update.final, start + size
        if start >= len(emissions):
            break
    assert stream.frames == len(emissions)
    partial_result, [result] = stream.result(), stream.finish()
    assert result == partial_result and result.words == final + update.tail
    return result, len(final)


@pytest.fixture(scope="module")
def decoders(hlg_fst, data):
    return {
        model: fltop.GraphDecoder(hlg_fst(model), tokens=data / model / "tokens.txt", lm_weight=0.5)
        for model in MODELS
    }


@pytest.mark.parametrize("model", MODELS)
def test_word_times_match_those_of_the_ctc_decoder(decoders, data, utterances, model):
    emissions = utterances(model, "dev-other")[0][:30]
    ctc_results = fltop.Decoder(data / model / "tokens.txt").decode_batch(emissions)
    match_count = total = 0
    for [actual], [expected] in zip(
        decoders[model].decode_batch(emissions), ctc_results, strict=True
    ):
        assert " ".join(word.text for word in actual.words) == actual.text
        assert all(0 <= word.confidence <= 1 and word.start < word.end for word in actual.words)
        assert all(left.end <= right.start for left, right in itertools.pairwise(actual.words))
        expected_times = {(word.text.upper(), word.start, word.end) for word in expected.words}
        match_count += len(expected_times & set(get_word_times(actual)))
        total += len(expected_times)
    assert match_count > 0.65 * total  # The small LM lacks a fifth of the words.


@pytest.mark.parametrize("model", MODELS)
def test_stream_matches_decode_on_real_speech(decoders, utterances, model):
    decoder, final_total, total = decoders[model], 0, 0
    for index, emissions in enumerate(utterances(model, "dev-other")[0][:12]):
        actual, final_count = decode_in_chunks(decoder, emissions, [1 + index, 0, 5])
        assert [actual] == decoder.decode(emissions)
        final_total, total = final_total + final_count, total + len(actual.words)
    assert final_total > total / 2


def test_long_stream_matches_decode_and_finalizes_words(decoders, utterances):
    emissions = np.concatenate(utterances("wav2vec2", "dev-other")[0][:30])
    actual, final_count = decode_in_chunks(decoders["wav2vec2"], emissions, [40])
    assert [actual] == decoders["wav2vec2"].decode(emissions)
    assert final_count > len(actual.words) - 10


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    tokens=st.sampled_from([LETTERS, ["<blk>", "▁a", "b", "▁", "c"], ["<blk>", *"abcd"]]),
    chunk_sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    threshold=st.sampled_from([1, 4, 20]),
)
def test_stream_matches_decode_for_random_graphs(
    scratch_directory, seed, tokens, chunk_sizes, threshold
):
    path = write_lang_directory(scratch_directory, make_random_fst(seed), tokens, ["a", "ab", "bc"])
    decoder = fltop.GraphDecoder(path, beam_threshold=threshold)
    emissions = make_random_emissions(seed, 60)
    [expected] = decoder.decode(emissions)
    assert decode_in_chunks(decoder, emissions, chunk_sizes)[0] == expected
    assert [word.text for word in expected.words] == expected.text.split()


def test_decode_batch_of_an_unpickled_decoder_matches_decode(decoders, utterances):
    decoder, emissions = decoders["wav2vec2"], utterances("wav2vec2", "dev-other")[0][:20]
    lengths = list(map(len, emissions))
    padded = np.stack(
        [np.pad(utterance, [(0, max(lengths) - len(utterance)), (0, 0)]) for utterance in emissions]
    )
    expected = [decoder.decode(utterance) for utterance in emissions]
    assert pickle.loads(pickle.dumps(decoder)).decode_batch(padded, lengths, 3) == expected
    assert pickle.loads(pickle.dumps(expected)) == expected
    assert decoder.decode_batch([]) == []


def test_lazy_fields_are_unaffected_by_later_calls(tmp_path):
    path = write_lang_directory(tmp_path, make_random_fst(1))
    decoder = fltop.GraphDecoder(path)
    batch = [make_random_emissions(seed, 30) for seed in range(5)]
    actual = [decoder.decode(emissions) for emissions in batch]  # They share one search's buffers.
    assert actual == [fltop.GraphDecoder(path).decode(emissions) for emissions in batch]


def test_decode_command_with_a_graph_matches_decode_batch(
    decoders, hlg_fst, data, utterances, tmp_path
):
    (tmp_path / "settings.json").write_text('{"version": 1, "lm_weight": 0.5, "word_score": 1}')
    command = [data / "wav2vec2/dev-other.npz", "--graph", hlg_fst("wav2vec2")]
    command += ["--settings", tmp_path / "settings.json", "-o", tmp_path / "out"]
    assert main(["decode", *map(str, command)]) == 0
    expected = decoders["wav2vec2"].decode_batch(utterances("wav2vec2", "dev-other")[0])
    assert list(read_references(tmp_path / "out").values()) == [best.text for [best] in expected]


@pytest.fixture
def build_graph(tmp_path):
    """`build_graph(tokens, lexicon)` returns the path of an HLG.fst, and its LM."""

    def build_hlg(tokens, lexicon):
        (tmp_path / "tokens").write_text("\n".join(tokens))
        (tmp_path / "lexicon").write_text(lexicon)
        words = list(dict.fromkeys(line.split()[0] for line in lexicon.splitlines()))
        lm = BackoffLM(np.random.default_rng(0), words, 1)
        arguments = "--tokens", tmp_path / "tokens", "--lexicon", tmp_path / "lexicon"
        return build_fst(tmp_path / "lang", lm.write(tmp_path / "lm.arpa"), *arguments), lm

    return build_hlg


@pytest.mark.parametrize("weight", [0, 0.5])
def test_score_is_the_acoustic_score_plus_the_weighted_lm_score(build_graph, weight):
    path, lm = build_graph(LETTERS, "ab a b |\nabc a b c |\n")
    emissions = make_peaked_emissions(LETTERS, "a b <blk> <blk> <blk> | a b c |", 0.999)
    [actual] = fltop.GraphDecoder(path, lm_weight=weight).decode(emissions)
    assert (actual.text, actual.tokens) == ("ab abc", [2, 3, 1, 2, 3, 4, 1])
    assert get_word_times(actual) == [("ab", 0, 2), ("abc", 6, 9)]
    assert actual.acoustic_score == pytest.approx(emissions.max(1).sum(), abs=1e-4)
    assert actual.lm_score == pytest.approx(lm(["ab", "abc"]), abs=0.01)
    assert actual.score == pytest.approx(
        actual.acoustic_score + weight * actual.lm_score * math.log(10)
    )


@pytest.mark.parametrize(
    ("tokens", "lexicon", "frames", "expected"),
    [
        ("K AE T S", "cat K AE T\ncats K AE T S\nat AE T", "K AE T S AE T", "cats 0 4 at 4 6"),
        ("北 京 人", "北京 北 京\n北 北\n人 人", "北 北 京 人", "北京 0 3 人 3 4"),
        (
            "▁new ▁york s",
            "NEW_YORK ▁new ▁york\n42 ▁new s",
            "▁new ▁york ▁new s",
            "NEW_YORK 0 2 42 2 4",
        ),
    ],
)
def test_decode_segments_words_without_separators(build_graph, tokens, lexicon, frames, expected):
    names = ["<blk>", *tokens.split()]
    path, _ = build_graph(names, lexicon)
    for has_lexicon in (True, False) if "cat" not in lexicon else (True,):
        if not has_lexicon:  # As in sherpa-onnx's models.
            path.with_name("lexicon.txt").unlink()
        [actual] = fltop.GraphDecoder(path).decode(make_peaked_emissions(names, frames, 0.9999))
        assert " ".join(map(str, itertools.chain(*get_word_times(actual)))) == expected


def compile_command_loop(tokens, commands, label_index, is_final):
    """Return a loop over `commands`, whose labels are on the tokens at `label_index`.

    Unless `is_final`, an epsilon arc leads from the loop's state to a separate final state.
    """
    arcs, state = ["0 0 1 0"], 0
    for label, command in enumerate(commands, 1):
        names, source = command.split(), 0
        for index, name in enumerate(names):
            state += 1
            target = 0 if index == len(names) - 1 else state
            output = label * (index == label_index % len(names))
            arcs += [f"{source} {target} {tokens.index(name) + 1} {output}", f"{state} {state} 1 0"]
            source = target
    ending = ["0"] if is_final else [f"0 {state + 1} 0 0", f"{state + 1}"]
    return compile_fst("\n".join(arcs + ending))


@pytest.mark.parametrize(
    ("label_index", "pause", "is_final"),
    [(0, 0, False), (-1, 0, False), (1, 5, False), (0, 0, True), (2, 0, True), (-1, 1, True)],
)
@pytest.mark.parametrize(
    ("tokens", "commands"),
    [
        (LETTERS, ["a b | c | b a |", "b c a | a b |"]),
        (["<blk>", "▁a", "▁b", "c"], ["▁a c ▁b ▁a c", "▁b ▁a c c"]),
    ],
)
def test_command_names_get_the_frames_of_their_commands(
    tmp_path, tokens, commands, label_index, pause, is_final
):
    fst, names = compile_command_loop(tokens, commands, label_index, is_final), ["ON", "OFF\xa02"]
    frames, expected = [], []
    for index in 0, 1, 1, 0, 0:
        length = len(commands[index].removesuffix("|").split())
        expected.append((names[index], len(frames), len(frames) + length))
        frames += commands[index].split() + ["<blk>"] * pause
    decoder = fltop.GraphDecoder(write_lang_directory(tmp_path, fst, tokens, names))
    emissions = make_peaked_emissions(tokens, " ".join(frames), 0.9999)
    [actual] = decoder.decode(emissions)
    assert get_word_times(actual) == expected
    streamed, final_count = decode_in_chunks(decoder, emissions, [2])
    assert streamed == actual and final_count >= 2


def test_word_times_exclude_silence_tokens(tmp_path):
    fst = compile_fst("0 0 2 0\n0 1 3 0\n1 0 4 1\n0")
    path = write_lang_directory(tmp_path, fst, ["<blk>", "SIL", "W", "N"])
    (tmp_path / "lexicon.txt").write_text("one W N\n")
    [actual] = fltop.GraphDecoder(path).decode(
        make_peaked_emissions(["<blk>", "SIL", "W", "N"], "SIL W N SIL W N")
    )
    assert get_word_times(actual) == [("one", 1, 3), ("one", 4, 6)]


def test_ctc_topology_outputs_tokens_despite_a_words_file(tmp_path):
    pairs = itertools.product(range(5), repeat=2)
    arcs = [f"{a} {b} {b + 1} {(b + 1) * (b not in (0, a))}" for a, b in pairs]
    decoder = fltop.GraphDecoder(
        write_lang_directory(tmp_path, compile_fst("\n".join([*arcs, *"01234"])))
    )
    emissions = make_random_emissions(0, 200)
    [expected], [actual] = fltop.Decoder(LETTERS).decode(emissions), decoder.decode(emissions)
    assert (actual.text, actual.words) == (expected.text, expected.words)
    assert decode_in_chunks(decoder, emissions, [3])[0] == actual


def test_const_fst_uses_its_own_symbol_table(tmp_path):
    words = kaldifst.SymbolTable()
    for word in "<eps>", "é":
        words.add_symbol(word)
    fst = compile_fst("0 0 3 1\n0")
    fst.input_symbols = fst.output_symbols = words
    path = write_lang_directory(tmp_path, kaldifst.StdConstFst(fst))
    (tmp_path / "words.txt").unlink()
    assert fltop.GraphDecoder(path).decode(make_peaked_emissions(LETTERS, "a"))[0].text == "é"


def test_partial_and_empty_results_log_warnings(tmp_path, caplog):
    decoder = fltop.GraphDecoder(write_lang_directory(tmp_path, compile_fst("0 1 3 1\n1 2 4 2\n2")))
    assert (
        decoder.decode_batch([make_peaked_emissions(LETTERS, "a")], names=["x"])[0][0].text == "one"
    )
    assert "utterance x reaches no final state" in caplog.text
    decoder = fltop.GraphDecoder(
        write_lang_directory(tmp_path, compile_fst("0 0 1 0\n0 0 3 1 30\n0"))
    )
    assert decode_in_chunks(decoder, make_peaked_emissions(LETTERS, "b"), [1])[0].text == ""
    assert "utterance of a stream is empty" in caplog.text


def test_feed_of_an_invalid_chunk_leaves_the_stream_unchanged(tmp_path):
    decoder = fltop.GraphDecoder(write_lang_directory(tmp_path, make_random_fst(1)))
    stream, emissions = decoder.stream(), make_random_emissions(1, 9)
    stream.feed(emissions[:4])
    with pytest.raises(ValueError, match="NaN"):
        stream.feed(emissions * np.nan)
    stream.feed(emissions[4:])
    assert stream.finish() == decoder.decode(emissions)
    with pytest.raises(ValueError, match="has finished"):
        stream.feed(emissions)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 0 0\n1 0 0 1 -1\n1", "epsilon arcs form a cycle"),
        ("0 0 0 0\n0 0 1 1\n0", "token ids plus one"),
        ("0 0 6 1\n0", "label 5, but the emissions have only 5 columns"),
        ("0 0 2 9\n0", "outputs word 9, which .*words.txt lacks"),
        ("0 0 2 1", "accepts nothing"),
    ],
)
def test_graph_decoder_rejects_an_invalid_graph(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        fltop.GraphDecoder(write_lang_directory(tmp_path, compile_fst(text)))


def test_graph_decoder_names_missing_files_and_invalid_options(tmp_path):
    path = write_lang_directory(tmp_path, make_random_fst(0))
    with pytest.raises(TypeError, match="nbest"):
        fltop.GraphDecoder(path, nbest=2)
    with pytest.raises(ValueError, match="lm_weight"):
        fltop.GraphDecoder(path, lm_weight=-1)
    (tmp_path / "isolated").mkdir()
    isolated_path = Path(shutil.copy(path, tmp_path / "isolated"))
    with pytest.raises(ValueError, match=r"no tokens\.txt"):
        fltop.GraphDecoder(isolated_path)
    with pytest.raises(ValueError, match=r"no words\.txt"):
        fltop.GraphDecoder(isolated_path, tokens=LETTERS)


@pytest.mark.parametrize("fst_type", [kaldifst.StdVectorFst, kaldifst.StdConstFst])
def test_corrupt_graph_file_raises_value_error_or_decodes(tmp_path, fst_type):
    path = write_lang_directory(tmp_path, fst_type(make_random_fst(3)))
    content, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    for stop in range(0, len(content), 7):
        path.write_bytes(content[:stop])
        with pytest.raises(ValueError, match=r"damaged|expected a vector or const FST"):
            fltop.GraphDecoder(path)
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + rng.bytes(1) + content[offset + 1 :])
        try:
            fltop.GraphDecoder(path).decode(make_random_emissions(0, 20))
        except ValueError:
            rejected_count += 1
    assert rejected_count > 20
