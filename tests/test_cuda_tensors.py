"""Every interface gives the same results for real speech on a GPU as on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fltop
from fltop import icefall
from fltop.cli import main
from fltop.pyctcdecode import build_ctcdecoder
from fltop.torchaudio import ctc_decoder, cuda_ctc_decoder
from fltop.vocabulary.tokens import find_blank
from tiny_models import save_letter_model, save_parakeet

RECORDING = Path(__file__).parents[1] / "recipes/librispeech/demo/train-demo/1/1/1-1-0103.opus"
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fltop prunes with torch")]


@pytest.fixture(scope="module", params=["wav2vec2", "parakeet", "weak"])
def model(request, data, utterances):
    emissions, texts = (part[:12] for part in utterances(request.param, "test-other"))
    directory = data / request.param
    names = (directory / "tokens.txt").read_text("utf-8").split()
    return SimpleNamespace(
        name=request.param,
        batch=torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, emissions)), True),
        lengths=torch.tensor(list(map(len, emissions)), dtype=torch.int32),
        hotwords=sorted({word for text in texts for word in text.split() if len(word) > 7}),
        names=names,
        blank=find_blank(names),
        tokens=str(directory / "tokens.txt"),
        lexicon=str(directory / "lexicon.txt"),
        lm=str(data / "lm/3gram-pruned.arpa.gz"),
    )


@pytest.fixture
def assert_same_on_both_devices(model):
    def compare_devices(decode):
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            batch = model.batch.to(dtype)
            assert decode(batch.cuda(), model.lengths.cuda()) == decode(batch, model.lengths)

    return compare_devices


def decode_as_stream(decoder, emissions):
    stream = decoder.stream()
    return [stream.feed(chunk) for chunk in emissions.split(10)], stream.finish()


@pytest.mark.parametrize("components", ["", "lm", "lm lexicon", "lm lexicon hotwords"])
def test_decoder_matches_cpu(model, assert_same_on_both_devices, components):
    decoder = fltop.Decoder(
        model.tokens, **{name: vars(model)[name] for name in components.split()}
    )
    assert_same_on_both_devices(decoder.decode_batch)
    assert_same_on_both_devices(decoder.with_options(nbest=5).decode_batch)
    assert_same_on_both_devices(
        lambda batch, lengths: decode_as_stream(decoder, batch[0, : lengths[0]])
    )


def test_graph_decoder_matches_cpu(model, assert_same_on_both_devices, hlg_fst):
    decoder = fltop.GraphDecoder(hlg_fst(model.name), tokens=model.tokens, lm_weight=0.5)
    assert_same_on_both_devices(decoder.decode_batch)
    assert_same_on_both_devices(
        lambda batch, lengths: decode_as_stream(decoder, batch[0, : lengths[0]])
    )


def test_torchaudio_decoders_match_cpu(model, assert_same_on_both_devices):
    def convert_to_lists(results):
        return [[(best.tokens.tolist(), best.words, best.score) for best in n] for n in results]

    blank = model.names[model.blank]
    special_tokens = {"blank_token": blank, "sil_token": "|" if "|" in model.names else blank}
    with_lexicon = ctc_decoder(model.lexicon, model.tokens, model.lm, nbest=2, **special_tokens)
    assert_same_on_both_devices(lambda *batch: convert_to_lists(with_lexicon(*batch)))
    assert_same_on_both_devices(
        lambda *batch: convert_to_lists(cuda_ctc_decoder(model.tokens, nbest=2)(*batch))
    )


def test_icefall_searches_match_cpu(model, assert_same_on_both_devices):
    def nll(encoder_out, encoder_out_lens, token_ids):
        return encoder_out.new_tensor([[len(ys)] for ys in token_ids], dtype=torch.float32)

    def rescore_with_attention(batch, lengths):
        return icefall.ctc_prefix_beam_search_attention_decoder_rescoring(
            batch, SimpleNamespace(nll=nll), batch, lengths, blank_id=model.blank
        )

    assert_same_on_both_devices(rescore_with_attention)
    for search in icefall.ctc_prefix_beam_search, icefall.ctc_prefix_beam_search_shallow_fussion:
        assert_same_on_both_devices(
            lambda *batch, search=search: search(*batch, blank_id=model.blank)
        )


def test_pyctcdecode_decode_matches_cpu(model, assert_same_on_both_devices):
    labels = ["" if token == model.blank else name for token, name in enumerate(model.names)]
    decoder = build_ctcdecoder(labels)
    assert_same_on_both_devices(lambda batch, lengths: decoder.decode(batch[0, : lengths[0]]))


def test_emit_and_transcribe_match_cpu(tmp_path, capsys):
    model_directory = save_letter_model(tmp_path / "model")
    arguments = [str(RECORDING), "--model", str(model_directory)]
    for device in "cpu", "cuda":
        assert main(["emit", *arguments, "--device", device, "-o", str(tmp_path / device)]) == 0
    actual, expected = (np.load(tmp_path / d / "1-1-0103.npz")["1-1-0103"] for d in ("cuda", "cpu"))
    np.testing.assert_allclose(actual, expected, atol=0.05)
    capsys.readouterr()
    assert main(["decode", str(tmp_path / "cuda")]) == 0
    expected_words = capsys.readouterr().out.split()[1:]
    assert main(["transcribe", *arguments, "--device", "cuda"]) == 0
    assert capsys.readouterr().out.split() == expected_words != []


@pytest.mark.parametrize("save_model", [save_letter_model, save_parakeet])
def test_batched_corpus_job_matches_cpu(tmp_path, capsys, save_model):
    paths = sorted(RECORDING.parent.glob("*.opus"))[:40]
    (tmp_path / "wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in paths))
    arguments = [str(tmp_path), "--model", str(save_model(tmp_path / "model")), "--window", "5"]
    for device in "cpu", "cuda":
        assert main(["emit", *arguments, "--device", device, "-o", str(tmp_path / device)]) == 0
    for key in (path.stem for path in paths):
        actual, expected = (np.load(tmp_path / d / f"{key}.npz")[key] for d in ("cuda", "cpu"))
        np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.1)
    capsys.readouterr()
    assert main(["decode", str(tmp_path / "cuda")]) == 0
    (tmp_path / "text").write_text(expected_text := capsys.readouterr().out)
    assert main(["transcribe", *arguments, "--device", "cuda"]) == 0
    assert capsys.readouterr().out == expected_text
    assert main(["align", *arguments, "--device", "cuda", "--format", "ctm"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(expected_text.split()) - len(paths)
