"""Where a comparison's runs execute: in this process, in a pool of processes or on Ray."""

import io
import logging
import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from flserver.errors import RunError
from flserver.results.layout import CHECKPOINT, SUMMARY, locked
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic
from testbed.config import Experiment

#: Free memory that each run is to have, when the number of runs at a time is not given.
BYTES_PER_RUN = 2 * 2**30


@dataclass(frozen=True)
class Job:
    """Start, or resume, the run in a folder."""

    config: Experiment
    folder: Path

    def execute(self, quiet: bool = True, cores: int | None = None) -> RunError | InputError | None:
        """Train on `cores` cores, unless the config says how many. Return the error, if any."""
        from testbed.run import run

        sys.path += [str(home) for home in self.config.import_from if str(home) not in sys.path]
        client = self.config.client
        client = client.model_copy(update={"workers": client.workers or cores})
        try:
            run(self.config.model_copy(update={"client": client}), self.folder, True, quiet)
        except (RunError, InputError) as error:
            return error
        return None


#: Takes jobs, and gives each with its error as it ends.
Executor = Callable[[Sequence[Job]], Iterator[tuple[Job, Exception | None]]]


def default_jobs() -> int:
    """A run for each core that memory allows. A GPU is driven by one run."""
    if Path("/dev/nvidiactl").exists():
        return 1
    return max(1, min(cpu_count(), psutil.virtual_memory().available // BYTES_PER_RUN))


@contextmanager
def on_this_machine(count: int, quiet: bool) -> Iterator[Executor]:
    """Execute `count` jobs at a time. Jobs that run alone print their rounds, unless `quiet`."""
    pools: list[ProcessPoolExecutor] = []

    def execute(jobs: Sequence[Job]) -> Iterator[tuple[Job, Exception | None]]:
        if min(count, len(jobs)) <= 1:
            for job in jobs:
                if not quiet:
                    print(job.folder.name, flush=True)
                yield job, job.execute(quiet)
            return
        if not pools:
            pools.append(ProcessPoolExecutor(count, initializer=_watch, initargs=(os.getpid(),)))
        cores = max(1, cpu_count() // min(count, len(jobs)))
        waiting = deque(jobs)
        running: dict[Future[Exception | None], Job] = {}
        try:
            while waiting or running:
                # The pool fails noisily if it is shut down with jobs in its own queue.
                while waiting and len(running) < count:
                    job = waiting.popleft()
                    running[pools[0].submit(_silently, job, cores)] = job
                ended = next(as_completed(running))
                yield running.pop(ended), ended.result()
        except BrokenExecutor as error:
            raise RunError(
                "a run's process died, perhaps for lack of memory; repeat the command with a "
                "lower --jobs, and it goes on from the finished rounds"
            ) from error

    try:
        yield execute
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _silently(job: Job, cores: int) -> Exception | None:
    """Progress bars of several runs would overwrite each other."""
    with redirect_stdout(io.StringIO()):
        return job.execute(cores=cores)


def _watch(parent: int) -> None:
    """End this worker when its parent is killed, so that it does not keep a run's folder locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def on_ray(address: str) -> Iterator[Executor]:
    """Execute jobs on a Ray cluster, one for each CPU. A run's folder travels there and back."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    def execute(jobs: Sequence[Job]) -> Iterator[tuple[Job, Exception | None]]:
        gpus = 1 if ray.cluster_resources().get("GPU") else 0
        task = ray.remote(num_cpus=1, num_gpus=gpus)(_in_temporary_folder)
        running = {task.remote(job, _files(job.folder)): job for job in jobs}
        try:
            while running:
                [ended], _ = ray.wait(list(running))
                job = running.pop(ended)
                try:
                    error, files = ray.get(ended)
                except ray.exceptions.RayError as fault:
                    error, files = RunError(f"on Ray: {fault}"), None
                if files:
                    with locked(job.folder):
                        _put(files, job.folder)
                yield job, error
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)

    with ExitStack() as connection:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"--ray {address}: {error}") from error
            connection.callback(ray.shutdown)
        yield execute


def _in_temporary_folder(
    job: Job, files: dict[str, bytes]
) -> tuple[Exception | None, dict[str, bytes]]:
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, job.folder.name)
        _put(files, folder)
        return _silently(Job(job.config, folder), cores=1), _files(folder)


def _files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _put(files: dict[str, bytes], folder: Path) -> None:
    """Write in a run's own order, so that an interruption leaves a folder that resumes."""
    (folder / SUMMARY).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: (name == SUMMARY, name == CHECKPOINT, name)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / name, files[name])
