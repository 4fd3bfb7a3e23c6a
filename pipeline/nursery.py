"""The process that starts local dask workers, replaces those that die, and ends with the client.

It imports everything once and then forks, so a worker starts in milliseconds. It reads a pipe from
the client, whose end it sees however the client dies. This module imports little, so that the
command line can start a nursery before it imports the rest of cepmill.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

LOOPBACK = "127.0.0.1"
SETTINGS = {
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.worker-ttl": None,  # a stage may hold the GIL, or a laptop may sleep
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
FALSE_STARTS = 5
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve(0)"


class Nursery:
    """The client's handle on the process. It begins to import at once."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=2,  # what a stage prints goes with the messages, and not into `--json`
            bufsize=0,
            env=ONE_THREAD | dict(os.environ),
            process_group=0,  # Ctrl-C is for the client alone
        )

    def start(self, scheduler: str, count: int) -> None:
        """Keep this many workers on that scheduler."""
        with suppress(BrokenPipeError):  # `ended` tells of that
            self._process.stdin.write(order(scheduler, count))  # type: ignore[union-attr]

    @property
    def ended(self) -> bool:
        """Whether no more workers will come."""
        return self._process.poll() is not None

    def close(self) -> None:
        """End the workers at once. No file that a run relies on is ever half written."""
        self._process.stdin.close()  # type: ignore[union-attr]
        self._process.wait()


_started_early: list[Nursery] = []


@contextmanager
def head_start(jobs: int | None) -> Iterator[None]:
    """If several jobs are asked for, have a nursery importing by the time `nursery` is called."""
    if (jobs or 1) == 1 or _started_early:
        yield
        return
    _started_early.append(Nursery())
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close()


def nursery() -> Nursery:
    """The nursery that had a head start, or a new one. The caller closes it."""
    try:
        return _started_early.pop()
    except IndexError:
        return Nursery()


def order(scheduler: str, count: int) -> bytes:
    """The one line that a nursery reads."""
    return json.dumps([scheduler, count, list(map(str, sys.path))]).encode() + b"\n"


def serve(lifeline: int) -> None:
    """Be the nursery, until the pipe with this descriptor closes."""
    import multiprocessing.connection

    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers: dict[Any, tuple[Any, Any]] = {}
    heard, ordered, changing = bytearray(), threading.Event(), threading.Lock()

    def end() -> None:
        with changing:
            for process, _ in workers.values():
                process.kill()
            for process, _ in workers.values():
                process.join()
            if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
                os.killpg(0, 9)  # with any commands that the workers ran
            os._exit(0)

    def listen() -> None:
        while piece := os.read(lifeline, 1 << 16):
            heard.extend(piece)
            if piece.endswith(b"\n"):
                ordered.set()
        end()

    threading.Thread(target=listen, daemon=True).start()
    import_module("cepmill.preload")
    ordered.wait()
    scheduler, count, sys.path[:] = json.loads(heard)
    false_starts = 0
    while false_starts < FALSE_STARTS * count:
        with changing:
            while len(workers) < count:
                joined = context.RawValue("b", 0)
                process = context.Process(target=_work, args=(scheduler, joined))
                process.start()
                workers[process.sentinel] = process, joined
        for sentinel in multiprocessing.connection.wait(list(workers)):
            with changing:
                process, joined = workers.pop(sentinel)
                process.join()
            false_starts = 0 if joined.value else false_starts + 1
    end()


def _work(scheduler: str, joined: Any) -> None:
    import asyncio
    import logging

    import dask.config
    from distributed import Worker

    async def work() -> None:
        async with Worker(
            scheduler,
            nthreads=1,
            memory_limit=0,
            host=LOOPBACK,
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
            death_timeout=30,
        ) as worker:
            joined.value = 1
            logging.getLogger("distributed").setLevel(
                logging.CRITICAL
            )  # the client tells of faults
            await worker.finished()

    dask.config.set(SETTINGS)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(work())
    os._exit(0)  # without waiting for a task that nobody wants any more
