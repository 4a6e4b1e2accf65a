"""Each family of CTC models, compared with transformers' tokens results."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

from fltop.pyctcdecode import BeamSearchDecoderCTC
from fltop.transcription import Transcriber
from fltop.transcription.pretrained import PretrainedModel
from fltop.vocabulary.token_formats import read_pretrained_tokens
from tiny_models import (
    LETTERS,
    make_letter_tokenizer,
    make_vocabulary,
    save_letter_model,
    save_tiny_model,
)

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
FAIRSEQ_TOKENS = ["<s>", "<pad>", *LETTERS[2:]]


def transcribe_samples(transcriber, directory, samples=NOISE):
    soundfile.write(directory / "a.wav", samples, 16000, "FLOAT")
    return transcriber.transcribe(directory / "a.wav").text


def run_transformers(directory, labels=None, **options):
    network = transformers.AutoModelForCTC.from_pretrained(directory, **options)
    features = transformers.AutoFeatureExtractor.from_pretrained(directory)
    inputs = features(NOISE, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    with torch.no_grad():
        return network(**inputs, labels=labels)


@pytest.mark.parametrize("family", MODEL_FOR_CTC_MAPPING_NAMES)
def test_blank_and_text_match_the_loss_and_tokenizer_of_each_family(tmp_path, family):
    transcriber = Transcriber(save_tiny_model(tmp_path, family), top_n=1)
    model, labels = transcriber.model, torch.tensor([[3]])
    output = run_transformers(tmp_path, labels)
    emissions = output.logits[0].log_softmax(-1)
    loss = torch.nn.functional.ctc_loss(emissions, labels[0], (len(emissions),), (1,), model.blank)
    assert loss.item() == pytest.approx(output.loss.item(), rel=1e-4)

    path = np.random.default_rng(0).integers(min(len(model.tokenizer), len(model.tokens)), size=60)
    peaked_emissions = np.eye(len(model.tokens), dtype=np.float32)[path] * 20 - 20
    expected = model.tokenizer.decode(path, clean_up_tokenization_spaces=False)
    if family == "lasr_ctc":  # A subword model's sentence markers are tags.
        expected = expected.replace("<s>", " ").replace("</s>", " ")
    assert transcriber.decoder.decode(peaked_emissions)[0].text.split() == expected.split()
    assert (
        BeamSearchDecoderCTC.from_pretrained(tmp_path).decode(peaked_emissions).split()
        == expected.split()
    )
    assert abs(len(NOISE) / model.samples_per_frame - len(emissions)) < 4
    transcribe_samples(transcriber, tmp_path, NOISE[:1])  # Shorter than the receptive field.


@pytest.mark.parametrize("blank", [0, 1])
def test_blank_is_inferred_from_silence_for_fairseq_token_order(tmp_path, blank):
    save_letter_model(
        tmp_path, tokenizer=make_letter_tokenizer(tmp_path, make_vocabulary(FAIRSEQ_TOKENS))
    )
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights["lm_head.bias"][blank] = 100
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert PretrainedModel(tmp_path).blank == blank
    with pytest.raises(ValueError, match="pass blank="):
        _ = read_pretrained_tokens(tmp_path).blank


def test_read_pretrained_tokens_ignores_a_stale_fairseq_pad_token_id(tmp_path):
    assert read_pretrained_tokens(save_letter_model(tmp_path, pad_token_id=1)).blank == 0


def test_read_pretrained_tokens_supports_custom_special_tokens(tmp_path):
    vocabulary = make_vocabulary(["a", "b", "_", "[UNK]", "[PAD]"])
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "word_delimiter_token": "_"}
    tokenizer = make_letter_tokenizer(tmp_path, vocabulary, **special)
    tokens = read_pretrained_tokens(save_letter_model(tmp_path, tokenizer=tokenizer, vocab_size=7))
    assert (tokens.names, tokens.blank, tokens.separator) == ([*vocabulary, "<s>", "</s>"], 4, "_")


def test_do_lower_case_applies_to_tokens_but_not_to_lexicon_words(tmp_path):
    tokenizer = make_letter_tokenizer(tmp_path, make_vocabulary(LETTERS), do_lower_case=True)
    decoder = Transcriber(save_letter_model(tmp_path, tokenizer=tokenizer)).decoder
    text = decoder.decode(np.eye(10, dtype=np.float32)[[5, 4, 6]] * 20 - 20)[0].text
    assert text == tokenizer.decode([5, 4, 6]) == "a b"
    lexicon_decoder = Transcriber(tmp_path, lexicon={"AB": [["A", "B", "|"]]}).decoder
    assert lexicon_decoder.decode(np.eye(10, dtype=np.float32)[[5, 6]] * 20 - 20)[0].text == "AB"


def test_decode_separates_phonemes_with_spaces(tmp_path):
    make_letter_tokenizer(tmp_path, make_vocabulary([*LETTERS[:4], "n", "aj", "s"]))
    tokenizer = transformers.Wav2Vec2PhonemeCTCTokenizer(
        tmp_path / "vocab.json", do_phonemize=False
    )
    decoder = Transcriber(save_letter_model(tmp_path, tokenizer=tokenizer)).decoder
    text = decoder.decode(np.eye(9, dtype=np.float32)[[4, 5, 6]] * 20 - 20)[0].text
    assert text == tokenizer.decode([4, 5, 6]) == "n aj s"


def test_language_selects_the_mms_tokens_and_adapter(tmp_path):
    languages = {"eng": LETTERS, "fra": ["é", "|", "[x]", "<unk>", "<pad>", "z", "y"]}
    vocabulary = {
        name: make_vocabulary(tokens) for name, tokens in (languages | {"deu": LETTERS}).items()
    }
    tokenizer = make_letter_tokenizer(tmp_path, vocabulary, target_lang="eng")
    options = {"adapter_attn_dim": 2, "do_stable_layer_norm": True, "vocab_size": len(LETTERS)}
    save_letter_model(tmp_path, tokenizer=tokenizer, **options)
    config = transformers.AutoConfig.from_pretrained(tmp_path, vocab_size=9)
    adapter = transformers.Wav2Vec2ForCTC(config)._get_adapters()
    safetensors.torch.save_file(adapter, tmp_path / "adapter.fra.safetensors")

    assert PretrainedModel(tmp_path).tokens == LETTERS
    french = Transcriber(tmp_path, language="fra").model
    assert (french.tokens, french.blank) == ([*languages["fra"], "<s>", "</s>"], 4)
    logits = run_transformers(tmp_path, target_lang="fra", ignore_mismatched_sizes=True).logits
    np.testing.assert_allclose(
        french.compute_emissions(NOISE), logits[0].log_softmax(-1), atol=1e-5
    )
    for language, message in ("deu", "lacks adapter.deu"), ("xyz", "language="):
        with pytest.raises(ValueError, match=message):
            Transcriber(tmp_path, language=language)


def test_read_pretrained_tokens_reads_a_hub_model_without_torch():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from fltop.vocabulary.token_formats import read_pretrained_tokens as read;"
        "t = read('facebook/wav2vec2-base-960h'); print(len(t.names), t.blank, t.separator)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "32 0 |\n"


KEY_NAMES = """vocab_size pad_token_id blank_token_id pad_token word_delimiter_token target_lang
added_tokens_decoder do_lower_case content model vocab added_tokens id is_encoder_decoder 0 a"""
KEYS = st.sampled_from(KEY_NAMES.split())
VALUES = st.recursive(
    st.none() | st.integers(-2, 9) | st.floats() | st.sampled_from(LETTERS),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
)


@settings(max_examples=300)
@given(st.sampled_from(["config", "tokenizer_config", "vocab", "tokenizer"]), KEYS, VALUES)
def test_read_pretrained_tokens_parses_or_rejects_malformed_files(
    tmp_path_factory, name, key, value
):
    directory = tmp_path_factory.mktemp("damaged")
    files = {} if name == "tokenizer" else {"vocab": make_vocabulary(LETTERS)}
    for stem, content in (files | {name: files.get(name, {}) | {key: value}}).items():
        (directory / f"{stem}.json").write_text(json.dumps(content))
    try:
        tokens = read_pretrained_tokens(directory)
    except ValueError:
        return
    assert all(isinstance(tokens.names[blank], str) for blank in tokens.blank_candidates)
