from pathlib import Path

import numpy as np
import pytest
import soundfile

from fltop.cli import main
from tiny_models import save_letter_model


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return save_letter_model(tmp_path_factory.mktemp("model"), initializer_range=3.0)


@pytest.fixture
def run_job(tmp_path, monkeypatch, capsys, model_directory):
    """Run a command beside `data`, a Kaldi directory with three segments of two recordings."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for directory in "s1", "s2", "data":
        Path(directory).mkdir()
    soundfile.write("s1/001.wav", rng.uniform(-0.5, 0.5, 48_000), 16000)
    soundfile.write("s2/001.wav", rng.uniform(-0.5, 0.5, (16_000, 2)), 8000)
    Path("data/wav.scp").write_text("r2 s1/001.wav\nr1 s2/001.wav\n")
    Path("data/segments").write_text("a r2 1.5 2.5\nb r1 0.5 -1\nc r2 0.25 1.75\n")
    Path("data/utt2spk").write_text("a ann\nb bob\nc cy\n")

    def run_main(command_line):
        command, *arguments = command_line.split()
        model_flags = [] if command == "decode" else ["--model", str(model_directory)]
        capsys.readouterr()
        status, (out, err) = main([command, *model_flags, *arguments]), capsys.readouterr()
        return status, out, [line for line in err.splitlines() if line.startswith("fltop")]

    return run_main
