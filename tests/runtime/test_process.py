import os
import resource
import signal
import subprocess
import sys

import pytest

from subprocess_helpers import start_process, wait_until

PROGRAM = (
    "from fltop.runtime.process import run_script; run_script(lambda: print('é' * {}, end=''))"
)


def run_print_script(character_count, unbuffered="", **options):
    command = [sys.executable, "-B", "-c", PROGRAM.format(character_count)]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONIOENCODING": "ascii"}
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("character_count", [30, 300_000])
def test_run_script_fails_on_truncated_output(tmp_path, unbuffered, character_count):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    with (tmp_path / "out").open("w") as output:
        process = run_print_script(
            character_count, unbuffered, stdout=output, preexec_fn=limit_file_size
        )
    assert (process.returncode, process.stderr) == (
        1,
        b"-c: error: standard output: File too large\n",
    )


def test_run_script_fails_on_closed_stdout():
    process = run_print_script(1, preexec_fn=lambda: os.close(1))
    assert process.returncode == 1 and b"standard output" in process.stderr


def test_run_script_exits_silently_on_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        process = run_print_script(1, stdout=output)
    assert (process.returncode, process.stderr) == (141, b"")


def test_run_script_prints_utf8_in_any_locale():
    assert run_print_script(2, stdout=subprocess.PIPE).stdout == "éé".encode()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGHUP])
def test_termination_removes_the_temporary_file_and_keeps_the_old_output(tmp_path, signum):
    (output := tmp_path / "lm.arpa").write_text("old")
    with start_process(
        *(sys.executable, "-m", "fltop", "lm", "train", "-", "-o", output),
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signum, signal.SIG_DFL),  # nohup would ignore SIGHUP.
    ) as process:
        wait_until(lambda: any(path != output for path in tmp_path.iterdir()), process)
        process.send_signal(signum)
        assert (process.wait(), process.stdout.read()) == (-signum, "")
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "old"
