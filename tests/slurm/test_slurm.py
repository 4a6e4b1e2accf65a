"""These need the Slurm that tests/slurm/run.sh starts."""

import re
import signal
import sys

import pytest

from subprocess_helpers import (
    ROOT,
    make_real_audio_options,
    make_recipe_command,
    parse_wer_table,
    run_command,
    start_process,
    wait_until,
)


@pytest.fixture
def step(tmp_path):
    def make_command(program, *options):
        launcher = ROOT / "runner/step.py", tmp_path / "out", "--slurm=", *options
        return *launcher, "--", sys.executable, "-c", program

    return make_command


def list_running_jobs():
    return run_command("squeue", "--noheader", "--states=running", "--format=%i").split()


def test_recipe_runs_on_slurm_and_training_resumes_after_preemption(data, tmp_path):
    work_dir = tmp_path / "it's 100% $HOME"
    (tmp_path / "settings.json").write_text('{"version": 1, "beam_size": 5}')
    command = make_recipe_command(
        work_dir, *make_real_audio_options(data), "--test-sets", "dev-other test-clean", "--nj", 2
    )
    command += ("--vocab-size", 60, "--preset", "tiny", "--epochs", 4, "--world-size", 2)
    command += ("--settings", tmp_path / "settings.json", "--decoding-method", "torchaudio")
    process = start_process(*command, "--slurm", "--slurm-options", "--partition=normal --time=30")
    exp = work_dir / "exp/mini/tiny_bpe_60"
    wait_until((exp / "train/last.pt").exists, process)
    run_command("srun", "--partition=urgent", "--exclusive", "true")

    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert set(parse_wer_table(output)) == {("torchaudio", "no"), ("torchaudio", "yes")}
    log = (exp / "train/log/1.log").read_text()
    assert "2 x cpu" in log
    assert "DUE TO PREEMPTION" in log
    assert f"resuming in {re.search('stopped in (.*)', log)[1]}" in log
    assert re.findall(r"epoch (\d)/4", log) == list("1234")
    assert (exp / "decode/torchaudio-fltop/log/2.ok").exists()


def test_failed_array_task_fails_the_step_and_names_its_log(step, tmp_path):
    (tmp_path / "shards").mkdir()
    for name in "1.npz", "2.npz":
        (tmp_path / "shards" / name).touch()
    program = "import sys; sys.exit('the cause' if '2.npz' in sys.argv[1] else 0)"
    output = run_command(
        *step(program, "--shards", tmp_path / "shards", "--nj", 2), expect_success=False
    )
    assert "the cause" in output
    assert f"see {tmp_path}/out/log/2.log" in output


def test_step_reports_options_that_sbatch_rejects(step):
    assert "invalid partition" in run_command(
        *step("", "--slurm=--partition=none"), expect_success=False
    )


def test_job_near_its_time_limit_is_requeued_only_after_new_output(step, tmp_path):
    program = f"""
import os, pathlib, time
pathlib.Path({str(tmp_path / "out/0001.npz")!r}).touch()
log = pathlib.Path({str(tmp_path / "out/log/1.log")!r})
while not log.read_text().count("Raise " + "--time"):
    time.sleep(1)
"""
    assert "done in" in run_command(*step(program, "--slurm=--time=3"))
    assert (tmp_path / "out/log/1.log").read_text().count("DUE TO JOB REQUEUE") == 1


def test_requeued_task_does_not_requeue_the_rest_of_its_array(step, tmp_path):
    (tmp_path / "shards").mkdir()
    for name in "1.npz", "2.npz":
        (tmp_path / "shards" / name).touch()
    # The last task is the one whose job id is the whole array's.
    program = f"""
import os, pathlib, subprocess, time
out, task = pathlib.Path({str(tmp_path / "out")!r}), os.environ["SLURM_ARRAY_TASK_ID"]
if task == "2" and "SLURM_RESTART_COUNT" not in os.environ:
    (out / "0002.npz").touch()
    subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_ARRAY_JOB_ID"] + "_2"])
    time.sleep(600)
(out / task).touch()
while not (out / "2").exists():
    time.sleep(1)
"""
    assert "done in" in run_command(*step(program, "--shards", tmp_path / "shards", "--nj", 2))
    logs = [(tmp_path / f"out/log/{task}.log").read_text() for task in (1, 2)]
    assert [log.count("DUE TO JOB REQUEUE") for log in logs] == [0, 1]


def test_second_run_waits_for_orphaned_jobs_and_sigint_cancels_its_jobs(step):
    command = step("import time; time.sleep(600)")
    first = start_process(*command)
    wait_until(list_running_jobs, first)
    (orphan,) = list_running_jobs()
    first.kill()
    second = start_process(*command)
    assert f"waiting for Slurm job {orphan}" in second.stdout.readline()
    run_command("scancel", orphan)
    wait_until(lambda: set(list_running_jobs()) - {orphan}, second)
    second.send_signal(signal.SIGINT)
    assert second.wait() == 130
    assert not list_running_jobs()
