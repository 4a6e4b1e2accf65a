"""A job, and running jobs on the local machine."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from fltop.runtime.threads import get_core_count

TORCHRUN = ["-m", "torch.distributed.run"]


class Job(NamedTuple):
    command: list[str]
    log_path: Path


class JobError(Exception):
    def __init__(self, job: Job, reason: str, output_was_echoed: bool = False) -> None:
        super().__init__(f"a job {reason}; see {job.log_path}")
        self._log_path, self._output_was_echoed = job.log_path, output_was_echoed

    def read_log_tail(self) -> str:
        """Return the last 10 lines of the latest run's output, unless they were already printed."""
        log = self._log_path.read_text(encoding="utf-8", errors="replace")
        lines = log.rsplit("\n# ", 1)[-1].splitlines()[1:]  # Each run starts with a `# ` header.
        return "" if self._output_was_echoed else "\n".join(lines[-10:])


def run_locally(jobs: list[Job], lock_descriptor: int) -> None:
    """Run `jobs` in parallel, and terminate all if one fails. A single job's output is echoed.

    The jobs inherit `lock_descriptor`, so the step stays locked even if this process is killed.
    """
    is_single_job = len(jobs) == 1
    environment = {"PYTHONUNBUFFERED": "1"}
    if not is_single_job:
        environment["OMP_NUM_THREADS"] = str(max(1, get_core_count() // len(jobs)))
    if not (is_single_job and sys.stdout.isatty()):
        environment["TQDM_DISABLE"] = "1"
    # Handle SIGTERM like Ctrl-C, so that the jobs do not outlive this process.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    processes: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            job_by_future = {}
            for job in jobs:
                process = subprocess.Popen(
                    job.command,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment | os.environ,
                    pass_fds=[lock_descriptor],
                )
                processes.append(process)
                job_by_future[pool.submit(_log_output, process, job.log_path, is_single_job)] = job
            for future in as_completed(job_by_future):
                if status := future.result():
                    cause = f"status {status}" if status > 0 else signal.Signals(-status).name
                    raise JobError(job_by_future[future], f"failed with {cause}", is_single_job)
        finally:
            for process in processes:
                process.terminate()


def _log_output(process: subprocess.Popen[bytes], log_path: Path, echo: bool) -> int:
    """Append the output of `process` to `log_path` until it exits, and return its exit status."""
    assert process.stdout
    partial_line = b""
    with log_path.open("ab", buffering=0) as log:
        while output := os.read(process.stdout.fileno(), 1 << 16):
            if echo:
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
            # A progress bar redraws its line after a carriage return. Log only its last state.
            *lines, partial_line = (
                line.rsplit(b"\r", 1)[-1] for line in (partial_line + output).split(b"\n")
            )
            log.writelines(line + b"\n" for line in lines)
        log.write(partial_line)
    return process.wait()


def list_visible_gpus() -> list[str]:
    """Return values for CUDA_VISIBLE_DEVICES. It avoids torch, whose import takes seconds."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        result = subprocess.run(query, capture_output=True, text=True)
        names = "" if result.returncode else result.stdout
    return [name for name in (names or "").replace(",", " ").split() if name != "-1"]


def wrap_in_torchrun(job: Job, world_size: int | None) -> Job:
    """Make `job` run in `world_size` processes, by default one per GPU."""
    world_size = world_size or len(list_visible_gpus())
    if world_size <= 1:
        return job
    python, *script = job.command
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [*TORCHRUN, *rendezvous, f"--nproc-per-node={world_size}"]
    return Job([python, *launcher, *script], job.log_path)
