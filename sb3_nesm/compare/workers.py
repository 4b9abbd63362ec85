"""Send runs to other processes, so that a run that takes its process down costs no other."""

import os
import queue
import threading
import time
from collections.abc import Generator
from contextlib import closing
from unittest.mock import patch

from joblib import Parallel, delayed
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from sb3_nesm.compare.records import Run, Settings
from sb3_nesm.compare.training import train
from sb3_nesm.zoo.errors import InputError

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def train_all(runs: list[Settings], gym_packages: list[str], backend: str, jobs: int | None) -> Generator[Run]:
    """Yield each run as it ends. One joblib thread waits on each run in progress.

    :param runs: what to train
    :param gym_packages: modules for the workers to import
    :param backend: "joblib" for processes on this machine, or "ray"
    :param jobs: runs at a time; by default 1 on this machine, and one per CPU of a Ray cluster
    """
    workers = _RayWorkers(jobs) if backend == "ray" else _LocalWorkers(jobs or 1)
    with closing(workers):
        parallel = Parallel(workers.size, backend="threading", batch_size=1, return_as="generator_unordered")
        yield from parallel(delayed(workers.train)(settings, gym_packages) for settings in runs)


def _exit_with(parent: int) -> None:
    """Stop this worker when the command is killed, since nothing is left to save its run."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _LocalWorkers:
    """One single-process pool per job. A crash in a shared pool would end every run in it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pools: list[ProcessPoolExecutor] = []
        self._idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
        for _ in range(size):
            self._idle.put(self._new_pool())

    def _new_pool(self) -> ProcessPoolExecutor:
        # On Windows a virtual environment's launcher stands between a worker and the command.
        watcher = {"initializer": _exit_with, "initargs": (os.getpid(),)} if os.name == "posix" else {}
        self._pools.append(pool := ProcessPoolExecutor(1, env=_ONE_THREAD, **watcher))
        return pool

    def train(self, settings: Settings, gym_packages: list[str]) -> Run:
        pool = self._idle.get()
        try:
            return pool.submit(train, settings, gym_packages).result()
        except BrokenProcessPool:
            pool = self._new_pool()
            return Run(settings, "failed", "The worker process died, from a crash or for lack of memory")
        finally:
            self._idle.put(pool)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)


class _RayWorkers:
    """Tasks on the Ray cluster that ``RAY_ADDRESS`` names, or else on a private one on this machine."""

    def __init__(self, size: int | None) -> None:
        address = os.environ.get("RAY_ADDRESS") or "local"
        # Ray reads this switch as it is imported. On any system, 0 keeps a new cluster on the loopback interface.
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == "local" else {}
        with patch.dict(os.environ, loopback):
            try:
                import ray
            except ImportError as error:
                raise InputError('--backend ray needs Ray. In the checkout, run: pip install ".[ray]"') from error
            self._ray = ray
            self._connected_here = not ray.is_initialized()
            if self._connected_here:
                # Without a dashboard this server only gathers usage data, for which it calls cloud metadata services.
                with patch("ray._private.node.Node.start_api_server"):
                    try:
                        ray.init(address, include_dashboard=False)
                    except ConnectionError as error:
                        raise InputError(f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {error}") from error
        self.size = size or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        # One retry covers a node that the cluster lost.
        self._train = ray.remote(num_cpus=1, max_retries=1)(train)

    def train(self, settings: Settings, gym_packages: list[str]) -> Run:
        try:
            return self._ray.get(self._train.remote(settings, gym_packages))
        except self._ray.exceptions.RayError as error:
            return Run(settings, "failed", f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}")

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()
