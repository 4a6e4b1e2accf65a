"""Running a step's jobs through sbatch. Every job can be rerun, so every job can be requeued."""

import hashlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

from jobs import TORCHRUN, Job, JobError

_POLL_SECONDS = 10
_NFS_TIMEOUT_SECONDS = 60  # NFS may take this long to show a file that another machine created.

# Slurm requeues a pre-empted job, but not one that reaches its time limit, so the job requeues
# itself on a signal. A job with no new output would only repeat its work, and is left to time out.
# One task of an array has the job id of the whole array, so tasks are addressed by their index.
_TIME_LIMIT_SIGNAL = "--signal=B:USR1@120"
_REQUEUE_TRAP = """\
list_outputs() {
  cd "$directory"
  find . -path ./log -prune -o -name last.pt -printf '%T@\\n' -o -name '[!.]*' -print | sort
}
initial_outputs=$(list_outputs)
requeue_job() {
  if [[ $(list_outputs) != "$initial_outputs" ]]; then
    task=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
  else
    echo "The time limit is near, and this job has saved nothing to resume from. Raise --time."
  fi
}
trap requeue_job USR1"""


class SlurmClient:
    """Submits the jobs of the step that writes `directory`, and waits for them."""

    def __init__(self, directory: Path, options: str, gpu_options: str | None) -> None:
        self._options = shlex.split(options)
        self._gpu_options = None if gpu_options is None else shlex.split(gpu_options)
        self._log_directory = directory.absolute() / "log"
        path_hash = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:8]
        self._job_name = f"fltop-{directory.name.replace(',', '_')}-{path_hash}"

    def wait_for_earlier_jobs(self) -> None:
        """Wait for the jobs of a run.sh that was killed, for example by a lost connection."""
        if job_ids := self._list_queued_jobs():
            print(f"waiting for Slurm job {job_ids[0]} of an earlier run", flush=True)
        while self._list_queued_jobs():
            time.sleep(_POLL_SECONDS)

    def run_array(self, jobs: list[Job], use_gpu: bool) -> None:
        cases = [f"{task}) {shlex.join(job.command)} ;;" for task, job in enumerate(jobs, 1)]
        lines = ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
        options = [f"--array=1-{len(jobs)}", *self._get_resource_options(1 if use_gpu else 0)]
        self._submit_script(jobs, options, lines, is_array=True)

    def run_distributed(self, job: Job, nodes: int, processes_per_node: int) -> None:
        """Run one torchrun per node. The rendezvous is on the first, at a port from the job id."""
        python, *script = job.command
        launcher = [f"--nnodes={nodes}", f"--nproc-per-node={processes_per_node}"]
        rendezvous = (
            '--rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" '
            '--rdzv-endpoint="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))"'
        )
        lines = [
            'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"',
            f"srun --kill-on-bad-exit {shlex.join([python, *TORCHRUN, *launcher])} {rendezvous} "
            + shlex.join(script),
        ]
        options = [
            f"--nodes={nodes}",
            "--ntasks-per-node=1",
            *self._get_resource_options(processes_per_node),
        ]
        self._submit_script([job], options, lines, is_array=False)

    def _get_resource_options(self, gpu_count: int) -> list[str]:
        if gpu_count and self._gpu_options is not None:
            return [f"--gpus-per-node={gpu_count}", *self._options, *self._gpu_options]
        return self._options

    def _submit_script(
        self, jobs: list[Job], options: list[str], lines: list[str], *, is_array: bool
    ) -> None:
        """Run the shell `lines` with the sbatch `options`, and check that all `jobs` succeeded."""
        log_name, task_id = ("%a", "${SLURM_ARRAY_TASK_ID}") if is_array else ("1", "1")
        # sbatch does not report which task failed, and may report a cancelled task as successful.
        success_markers = [self._log_directory / f"{job.log_path.stem}.ok" for job in jobs]
        for marker in success_markers:
            marker.unlink(missing_ok=True)
        script = self._log_directory / "job.sh"
        body = [
            "#!/usr/bin/env bash",
            "export TQDM_DISABLE=1 PYTHONUNBUFFERED=1",
            f"directory={shlex.quote(str(self._log_directory.parent))}",
            _REQUEUE_TRAP,
            "{",
            "set -e",
            *lines,
            f'touch "$directory/log/{task_id}.ok"',
            "} &",  # bash runs a trap only while it is in `wait`.
            "wait $! || wait $!",  # The trap interrupts the first `wait`.
        ]
        script.write_text("".join(f"{line}\n" for line in body), encoding="utf-8")
        output_option = f"--output={str(self._log_directory).replace('%', '%%')}/{log_name}.log"
        fixed_options = [
            "--requeue",
            "--open-mode=append",
            _TIME_LIMIT_SIGNAL,
            f"--job-name={self._job_name}",
            output_option,
        ]

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            result = subprocess.run(
                ["sbatch", "--wait", *options, *fixed_options, script],
                capture_output=True,
                text=True,
            )
        except KeyboardInterrupt:
            subprocess.run(["scancel", "--me", f"--name={self._job_name}"], check=False)
            raise
        if not result.stdout:
            raise ValueError(f"sbatch rejected {script}: {result.stderr.strip()}")
        deadline = time.monotonic() + (0 if result.returncode else _NFS_TIMEOUT_SECONDS)
        expected = set(success_markers)
        while expected - set(self._log_directory.iterdir()) and time.monotonic() < deadline:
            time.sleep(1)
        for job, marker in zip(jobs, success_markers, strict=True):
            if not marker.exists():
                raise JobError(job, f"failed or was cancelled ({result.stdout.strip()})")

    def _list_queued_jobs(self) -> list[str]:
        command = ["squeue", "--me", "--noheader", "--format=%i", f"--name={self._job_name}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise ValueError(f"squeue failed: {result.stderr.strip()}")
        return result.stdout.split()
