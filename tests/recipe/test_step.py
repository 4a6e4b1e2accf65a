"""runner/step.py: when a step runs, and what its output directory then contains."""

import json
import os
import re
import signal
import sys

import pytest

from subprocess_helpers import ROOT, run_command, start_process, wait_until

# Appends its arguments to `calls`. It fails if `failARGUMENT` exists, and hangs if `hang` exists.
SCRIPT = """
import os, pathlib, sys, time
directory = pathlib.Path(sys.argv[1])
arguments = [os.path.basename(argument) for argument in sys.argv[2:]]
with open(directory / "calls", "a") as calls:
    print(*arguments, file=calls)
print("progress 1\\rprogress 2")
if any((directory.parent / f"fail{argument}").exists() for argument in arguments):
    sys.exit("the cause")
if (directory.parent / "hang").exists():
    (directory / "pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


@pytest.fixture
def step(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "input").write_text("one")

    def make_command(*options, argument="a", directory=tmp_path / "out put"):
        script = sys.executable, tmp_path / "script.py", directory, argument
        runner = ROOT / "runner/step.py", directory, "--needs", tmp_path / "input"
        return *runner, *options, "--", *script

    make_command.directory = tmp_path / "out put"
    make_command.read_calls = lambda: (make_command.directory / "calls").read_text().splitlines()
    return make_command


def test_finished_step_is_skipped_until_its_input_or_arguments_change(step, tmp_path):
    assert "progress 2" in run_command(*step())
    os.utime(tmp_path / "input", (0, 0))
    assert "up to date" in run_command(*step())
    (tmp_path / "input").write_text("two")
    assert "have changed" in run_command(*step())
    run_command(*step(argument="b"))
    assert step.read_calls() == ["b"]
    log = (step.directory / "log/1.log").read_text()
    assert "progress 2" in log
    assert "progress 1" not in log


def test_stamp_keeps_its_stored_format(step, tmp_path):
    """Work directories outlive code updates, so the keys and the fingerprint must not change."""
    run_command(*step("--work-dir", tmp_path, "--extra=1"))
    assert json.loads((step.directory / ".step.json").read_text()) == {
        "recipe": {"arguments": ["script.py", "out put", "a"], "inputs": ["0a31c7ae43302368"]},
        "done": ["1"],
        "results": ["calls"],
    }


def test_large_input_is_compared_by_modification_time(step, tmp_path):
    os.truncate(tmp_path / "input", 1 << 27)
    run_command(*step())
    assert "up to date" in run_command(*step())
    os.utime(tmp_path / "input", (0, 0))
    assert "have changed" in run_command(*step())


def test_step_reruns_after_its_output_is_deleted(step):
    run_command(*step())
    (step.directory / "calls").unlink()
    run_command(*step())
    assert step.read_calls() == ["a"]


def test_changed_extra_argument_resumes_the_step(step):
    run_command(*step("--extra=1"))
    run_command(*step("--extra=2"))
    assert step.read_calls() == ["a 1", "a 2"]


def test_keep_outdated_moves_outputs_to_a_backup(step):
    for argument in "abc":
        run_command(*step("--keep-outdated", argument=argument))
    backups = [
        path.read_text() for path in sorted(step.directory.parent.glob("out put.old-*/calls"))
    ]
    assert (backups, step.read_calls()) == (["a\n", "b\n"], ["c"])


def test_step_rejects_a_directory_with_unrelated_files(step):
    step.directory.mkdir()
    (step.directory / "user_file").touch()
    assert "did not make" in run_command(*step(), expect_success=False)
    assert (step.directory / "user_file").exists()


def test_shards_are_distributed_over_jobs_and_a_failure_names_its_log(step, tmp_path):
    for name in "1.npz", "2.npz", "3.npz", "1.lca", ".partial-4.npz":
        (tmp_path / "shards").mkdir(exist_ok=True)
        (tmp_path / "shards" / name).touch()
    command = step("--shards", tmp_path / "shards", "--nj", 2)
    (tmp_path / "fail2.npz").touch()
    output = run_command(*command, expect_success=False)
    assert "the cause" in output
    assert f"see {step.directory}/log/2.log" in output
    (tmp_path / "fail2.npz").unlink()
    run_command(*command)
    assert sorted(step.read_calls()[-2:]) == ["a 1.npz 3.npz", "a 2.npz"]


def test_step_is_up_to_date_after_the_work_dir_moves(step, tmp_path):
    (tmp_path / "here").mkdir()
    run_command(*step("--work-dir", tmp_path / "here", directory=tmp_path / "here/out"))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert "up to date" in run_command(*step("--work-dir", moved, directory=moved / "out"))


def test_gpu_option_assigns_one_gpu_per_job(step, tmp_path):
    for name in "123":
        (tmp_path / f"{name}.npz").touch()
    command = step("--gpu", "--shards", tmp_path, "--nj", 8)
    run_command(*command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "4,6"})
    logs = [path.read_text() for path in sorted(step.directory.glob("log/*"))]
    assert [re.findall("DEVICES=(.)", log) for log in logs] == [["4"], ["6"]]


def test_step_waits_to_rebuild_while_another_step_reads_its_output(step, tmp_path):
    run_command(*step())
    (tmp_path / "hang").touch()
    reader = start_process(*step("--needs", step.directory, directory=tmp_path / "dependent"))
    wait_until((tmp_path / "dependent/pid").exists, reader)
    (tmp_path / "hang").unlink()
    assert "up to date" in run_command(*step())
    rebuilder = start_process(*step(argument="b"))
    assert "waiting for another run" in rebuilder.stdout.readline()
    assert step.read_calls() == ["a"]
    reader.terminate()
    assert "done in" in rebuilder.communicate()[0]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_step_is_unfinished_and_resumes(step, tmp_path, signum):
    (tmp_path / "hang").touch()
    process, pid = start_process(*step()), step.directory / "pid"
    wait_until(lambda: pid.exists() and pid.read_text(), process)
    process.send_signal(signum)
    assert process.wait()
    (tmp_path / "hang").unlink()
    if signum != signal.SIGKILL:
        dependent = step("--needs", step.directory, directory=tmp_path / "dependent")
        assert "is unfinished" in run_command(*dependent, expect_success=False)

    second_run = start_process(*step())
    if signum == signal.SIGKILL:  # The job survives, and still holds the lock.
        assert "waiting for another run" in second_run.stdout.readline()
        os.kill(int(pid.read_text()), signal.SIGKILL)
    assert "done in" in second_run.communicate()[0]
    assert step.read_calls() == ["a", "a"]
