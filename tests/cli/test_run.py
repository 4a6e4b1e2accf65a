import os
import subprocess
import sys

SCRIPT = """
import multiprocessing, sys
import torch
from torchaudio.models.decoder import ctc_decoder
import sibling_module

def count_hypotheses():
    decoder = ctc_decoder(None, ["-", "|", "a", "b"], nbest=9)
    return len(decoder(torch.tensor([[[-9.0, -9.0, -0.1, -3.0]]]))[0])

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(count_hypotheses(), pool.apply(count_hypotheses), sys.argv[1:])
    sys.exit(7)
"""


def run_script(*arguments, **environment):
    command = [sys.executable, "-m", "fltop", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_run_prunes_in_the_script_and_its_workers(tmp_path):
    (tmp_path / "my script.py").write_text(SCRIPT)
    (tmp_path / "sibling_module.py").touch()
    process = run_script("--top-n", 1, tmp_path / "my script.py", "--", "--top-n", "$HOME;", "-h")
    assert (process.returncode, process.stdout) == (7, "2 2 ['--', '--top-n', '$HOME;', '-h']\n")
    expected_report = "fltop run: replaced torchaudio's CTC decoders and decoded 2 frames\n"
    assert process.stderr.endswith(expected_report) and process.stderr.count("fltop run") == 1


def test_run_lists_the_supported_toolkits_if_nothing_was_decoded(tmp_path):
    (tmp_path / "script.py").write_text("import os, sys; os.fork() and os.wait(); sys.exit(3)")
    (tmp_path / "tmp").mkdir()
    process = run_script(tmp_path / "script.py", TMPDIR=str(tmp_path / "tmp"))
    [line] = process.stderr.splitlines()
    assert process.returncode == 3 and not os.listdir(tmp_path / "tmp")
    assert all(part in line for part in ("decoded nothing", "torchaudio", "k2"))


def test_run_settings_override_the_script_and_flags_override_the_settings(tmp_path):
    script, settings = tmp_path / "script.py", tmp_path / "settings.json"
    script.write_text(
        "import torch; from torchaudio.models.decoder import ctc_decoder\n"
        "decoder = ctc_decoder({'b': [['b']]}, ['-', '|', 'a', 'b'], word_score=-50)\n"
        "print(decoder(torch.tensor([[[-9.0, -9.0, -0.1, -3.0]]]))[0][0].words)"
    )
    settings.write_text('{"version": 1, "word_score": 1, "top_n": 1}')
    assert run_script("--settings", settings, "--top-n", 2, script).stdout == "['b']\n"


def test_run_executes_an_existing_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    (tmp_path / "script.py").write_text("import sys; print(sys.customised, 'torch' in sys.modules)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert run_script(tmp_path / "script.py", PYTHONPATH=path).stdout == "True False\n"


def test_run_reports_an_error_in_one_line(tmp_path):
    for arguments in [tmp_path / "absent.py"], ["--relative-threshold", 2, __file__]:
        process = run_script(*arguments)
        assert process.returncode == 1 and process.stderr.count("\n") == 1
