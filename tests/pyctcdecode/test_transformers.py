"""transformers' LM decoding with the plugin, on a real model."""

import json
import os
import subprocess
import sys

import pytest
import soundfile
import transformers

from fltop.cli import main
from fltop.evaluation.wer import count_errors
from fltop.files.hub import resolve_model_directory
from fltop.pyctcdecode import BeamSearchDecoderCTC, build_ctcdecoder

# Runs before the script, and makes it look as if neither package were installed.
HIDE_PACKAGES = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in HIDDEN else find(name, *rest)
HIDDEN = "kenlm", "pyctcdecode"
"""
SCRIPT = """
import json, sys
import pyctcdecode, soundfile, torch, transformers

directory, samples = sys.argv[1], soundfile.read(sys.argv[2], dtype="float32")[0]
pipe = transformers.pipeline("automatic-speech-recognition", directory)
transformers.AutoProcessor.from_pretrained(directory).save_pretrained("copy")
processor = transformers.Wav2Vec2ProcessorWithLM.from_pretrained("copy", beta=1.0)
with torch.no_grad():
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    logits = pipe.model(**inputs).logits.numpy()
batch = processor.batch_decode(logits, n_best=2, output_word_offsets=True)
single = processor.decode(logits[0], n_best=2, output_word_offsets=True)
assert all(batch[key] == [single[key]] for key in batch) and processor.language_model.beta == 1
assert processor.decode(logits[0], alpha=0.1).lm_score > single.lm_score[0]

pieces = ["<pad>", "<unk>", "\\u2581a", "b", "<s>", "</s>", "|"]
with open("pieces.json", "w") as file:
    json.dump({piece: index for index, piece in enumerate(pieces)}, file)
components = processor.feature_extractor, transformers.Wav2Vec2CTCTokenizer("pieces.json")
processor = transformers.Wav2Vec2ProcessorWithLM(*components, pyctcdecode.build_ctcdecoder(pieces))
assert processor.decode(torch.eye(7)[[2, 3, 2]].numpy()).text == "ab a"
incomplete_decoder = pyctcdecode.build_ctcdecoder(pieces[:3] + pieces[4:])
assert processor.get_missing_alphabet_tokens(incomplete_decoder, components[1]) == {"b"}
print(json.dumps([pipe.type, pipe(samples)["text"], single.text[0], 4 * logits.shape[1] + 3]))
"""
REFERENCE = "I REALLY LIKED THAT ACCOUNT OF HIMSELF BETTER THAN ANYTHING ELSE HE SAID"


@pytest.fixture(scope="module")
def audio(data):
    return data / "LibriSpeech/test-other/1688/142285/1688-142285-0003.flac"


@pytest.fixture(scope="module")
def model(scratch_directory, labels, arpa):
    """facebook/wav2vec2-base-960h, as it would be published with an LM."""
    name = "facebook/wav2vec2-base-960h"
    (scratch_directory / "model.safetensors").symlink_to(
        resolve_model_directory(name, ["*.safetensors"]) / "model.safetensors"
    )
    transformers.AutoConfig.from_pretrained(name).save_pretrained(scratch_directory)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(scratch_directory)
    features = transformers.AutoFeatureExtractor.from_pretrained(name).to_dict()
    features["processor_class"] = "Wav2Vec2ProcessorWithLM"
    (scratch_directory / "preprocessor_config.json").write_text(json.dumps(features))
    build_ctcdecoder(labels, arpa, alpha=0.3).save_to_dir(scratch_directory)
    return scratch_directory


def test_fltop_run_serves_transformers_without_pyctcdecode_and_kenlm(model, audio, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_PACKAGES)
    (tmp_path / "script.py").write_text(SCRIPT)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-m", "fltop", "run", "script.py", model, audio],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    *outputs, frame_count = json.loads(process.stdout)
    assert outputs == ["ctc_with_lm", REFERENCE, REFERENCE]
    assert process.stderr.endswith(f"replaced pyctcdecode and decoded {frame_count:,} frames\n")


def test_pipeline_returns_word_timestamps_for_chunked_audio(model, audio):
    samples, name = soundfile.read(audio, dtype="float32")[0], "facebook/wav2vec2-base-960h"
    decoder = BeamSearchDecoderCTC.from_pretrained(model)
    assert decoder._language_model.alpha == 0.3
    pipe = transformers.pipeline("automatic-speech-recognition", name, decoder=decoder)
    options = {"chunk_length_s": 4, "stride_length_s": 1, "return_timestamps": "word"}
    actual = pipe(samples, **options)
    pipe.type = "ctc"
    greedy = pipe(samples, **options)
    assert count_errors([REFERENCE], [actual["text"]]).errors <= 1
    for word, greedy_word in zip(actual["chunks"], greedy["chunks"], strict=True):
        assert word["timestamp"] == pytest.approx(greedy_word["timestamp"], abs=0.1)


def test_transcribe_command_uses_lm_of_model(model, audio, capsys):
    texts = []
    for flags in [], ["--no-lm"]:
        arguments = ["transcribe", str(audio), "--model", str(model), "--lm-weight", "30", *flags]
        assert main(arguments) == 0
        texts.append(capsys.readouterr().out.strip())
    assert texts[0] != texts[1] == REFERENCE
