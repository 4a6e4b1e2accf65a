"""An untrained model of each CTC family in transformers, saved like its published checkpoints."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]
ENCODER_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
CONVOLUTION_CONFIG = {
    "conv_dim": (4,) * 7,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 1,
}


def save_model(directory, config, feature_extractor, tokenizer):
    torch.manual_seed(0)
    network = transformers.AutoModelForCTC.from_config(config)
    *_, head = (module for module in network.modules() if hasattr(module, "weight"))
    torch.nn.init.normal_(head.weight, std=5)
    for component in network, feature_extractor, tokenizer:
        component.save_pretrained(directory)
    return directory


def make_vocabulary(names):
    return {name: index for index, name in enumerate(names)}


def make_letter_tokenizer(directory, vocabulary, **options):
    directory.mkdir(exist_ok=True)
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    return transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json", **options)


def make_piece_tokenizer(pieces, blank, decoder=decoders.Metaspace):
    backend = Tokenizer(models.BPE(make_vocabulary(pieces), []))
    backend.decoder = decoder()
    return transformers.ParakeetTokenizer(tokenizer_object=backend, pad_token=blank)


def save_letter_model(directory, family="wav2vec2", tokenizer=None, **overrides):
    """Save a character model, by default with two more outputs than tokens."""
    tokenizer = tokenizer or make_letter_tokenizer(directory, make_vocabulary(LETTERS))
    options = {
        "vocab_size": len(tokenizer) + 2,
        "pad_token_id": tokenizer.pad_token_id,
        **ENCODER_CONFIG,
    }
    feature_extractor = transformers.Wav2Vec2FeatureExtractor()
    if family == "wav2vec2-bert":
        feature_extractor = transformers.SeamlessM4TFeatureExtractor()
    else:
        options |= CONVOLUTION_CONFIG | {"conv_dim": (4,) * (13 if family.startswith("sew") else 7)}
    config = transformers.AutoConfig.for_model(family, **options | overrides)
    return save_model(directory, config, feature_extractor, tokenizer)


def save_parakeet(directory):
    encoder = ENCODER_CONFIG | {"subsampling_conv_channels": 2}
    config = transformers.ParakeetCTCConfig(vocab_size=5, pad_token_id=4, encoder_config=encoder)
    tokenizer = make_piece_tokenizer(["<unk>", "▁a", "▁b", "c", "<pad>"], "<pad>")
    return save_model(directory, config, transformers.ParakeetFeatureExtractor(), tokenizer)


def save_lasr(directory):
    encoder = ENCODER_CONFIG | {"subsampling_conv_channels": 2}
    config = transformers.LasrCTCConfig(vocab_size=7, encoder_config=encoder)
    pieces = [(piece, 0.0) for piece in ["<epsilon>", "<s>", "</s>", "<unk>", "▁a", "▁b", "c"]]
    tokenizer = transformers.LasrTokenizer(vocab=pieces, pad_token="<epsilon>")
    return save_model(directory, config, transformers.LasrFeatureExtractor(), tokenizer)


def save_omniasr(directory):
    config = transformers.OmniASRCTCConfig(
        vocab_size=7, audio_config=ENCODER_CONFIG | CONVOLUTION_CONFIG
    )
    tokenizer = make_piece_tokenizer(["<s>", "<pad>", "</s>", "<unk>", " ", "a", "b"], "<s>")
    return save_model(directory, config, transformers.OmniASRFeatureExtractor(), tokenizer)


def save_granite(directory):
    encoder = ENCODER_CONFIG | {"vocab_size": 4, "num_hidden_layers": 2}
    config = transformers.GraniteSpeech5CTCConfig(vocab_size=4, encoder_config=encoder)
    tokenizer = make_piece_tokenizer(
        ["<|blank|>", "Ġa", "Ġb", "c"], "<|blank|>", decoders.ByteLevel
    )
    return save_model(directory, config, transformers.GraniteSpeech5FeatureExtractor(), tokenizer)


def save_tiny_model(directory, family):
    savers = {
        "parakeet_ctc": save_parakeet,
        "lasr_ctc": save_lasr,
        "omniasr_ctc": save_omniasr,
        "granite_speech5_ctc": save_granite,
    }
    return savers[family](directory) if family in savers else save_letter_model(directory, family)
