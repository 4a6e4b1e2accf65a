#!/usr/bin/env python3
"""Run one step of the recipe, locally or on Slurm, unless its output directory is up to date.

    step.py DIRECTORY [options] -- PROGRAM SCRIPT ARGS...

The command writes DIRECTORY. After an interruption, it runs again on its partial output. If its
arguments or inputs have changed, it starts with an empty directory.
"""

import argparse
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from fltop.runtime.process import run_script
from jobs import Job, JobError, list_visible_gpus, run_locally, wrap_in_torchrun
from locks import DirectoryLock, lock_input
from slurm import SlurmClient
from stamp import Stamp, compute_fingerprint

CHECKOUT_PREFIX = f"{Path(__file__).absolute().parents[1]}/"


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path)
    add("--work-dir", help="arguments under it are compared by their relative paths")
    add("--needs", type=Path, nargs="+", action="extend", default=[], help="the command's inputs")
    add("--shards", type=Path, nargs="+", default=[], help="directories of shards for the jobs")
    add("--nj", type=int, default=1, help="the maximum number of jobs for --shards")
    add("--extra", action="append", default=[], help="an argument whose change resumes the step")
    add("--keep-outdated", action="store_true", help="move outdated outputs to DIRECTORY.old-N")
    add("--gpu", action="store_true", help="give each job a separate GPU")
    add("--torchrun", action="store_true", help="run the script in --world-size processes")
    add("--world-size", type=int, help="processes per node (default: one per GPU)")
    add("--nodes", type=int, default=1)
    add("--slurm", help="submit the jobs with these sbatch options")
    add("--slurm-gpu", help="additional sbatch options for jobs that can use a GPU")
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:separator_index])
    args.command = argv[separator_index + 1 :]
    if not args.command:
        parser.error("give the command after --")
    return args


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    directory = args.directory
    (directory / "log").mkdir(parents=True, exist_ok=True)
    for path in args.needs + args.shards:
        lock_input(path)
    signature = compute_signature(args)
    lock = DirectoryLock(directory)
    # Check under a shared lock first, so that a finished step does not wait for its readers.
    for acquire_lock in lock.acquire_shared, lock.acquire_exclusive:
        acquire_lock()
        stamp = Stamp(directory, signature, args.extra)
        if stamp.is_up_to_date():
            print(f"{directory}: up to date")
            return
    slurm = None if args.slurm is None else SlurmClient(directory, args.slurm, args.slurm_gpu)
    if slurm:
        slurm.wait_for_earlier_jobs()
    stamp.mark_started(args.keep_outdated)

    jobs, start_time = create_jobs(args), time.monotonic()
    for job in jobs:
        with job.log_path.open("a", encoding="utf-8") as log:
            print(f"# {time.ctime()}\n# {shlex.join(job.command)}", file=log)
    print(f"{directory}: {len(jobs)} job{'s' * (len(jobs) > 1)}", flush=True)
    try:
        if slurm and args.torchrun:
            slurm.run_distributed(jobs[0], args.nodes, args.world_size or 1)
        elif slurm:
            slurm.run_array(jobs, args.gpu)
        elif args.torchrun:
            run_locally([wrap_in_torchrun(jobs[0], args.world_size)], lock.descriptor)
        else:
            run_locally(jobs, lock.descriptor)
    except JobError as error:
        sys.exit(f"{error.read_log_tail()}\nrun.sh: {error}")
    stamp.mark_finished()
    print(f"{directory}: done in {time.monotonic() - start_time:.0f} s")


def compute_signature(args: argparse.Namespace) -> dict[str, Any]:
    """Return what determines the step's output: its arguments and its inputs' fingerprints.

    It excludes the interpreter, and the locations of the work directory and the checkout.
    """
    return {
        "arguments": [
            argument.removeprefix(f"{args.work_dir}/").removeprefix(CHECKOUT_PREFIX)
            for argument in args.command[1:]
        ],
        "inputs": [compute_fingerprint(path) for path in args.needs + args.shards],
    }


def create_jobs(args: argparse.Namespace) -> list[Job]:
    """Distribute the shards round-robin over up to --nj jobs, as arguments after the command."""
    shards = [
        str(path)
        for directory in args.shards
        for path in sorted(directory.glob("[0-9]*"))
        if path.suffix in (".jsonl", ".npz")
    ]
    # Jobs that shared a GPU would distort each other's timings.
    gpus = list_visible_gpus() if args.gpu and args.slurm is None else []
    job_count = max(1, min(args.nj, len(shards), len(gpus) or args.nj))
    prefixes = [["env", f"CUDA_VISIBLE_DEVICES={gpu}"] for gpu in gpus] or [[]] * job_count
    return [
        Job(
            [*prefixes[index], *args.command, *shards[index::job_count], *args.extra],
            args.directory / f"log/{index + 1}.log",
        )
        for index in range(job_count)
    ]


if __name__ == "__main__":
    run_script(main)
