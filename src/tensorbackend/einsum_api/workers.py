"""Runs numbered batches of one job on an executor's workers, and gives their results in order."""

from __future__ import annotations

import os
import sys
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

from tensorbackend.errors import DTypeError

Job = Callable[[range], Any]
"""Holds the operands, and keeps what it compiles. It pickles, and never returns None."""

_BATCHES_A_THREAD = 4
_RECOUNT_EVERY = 32
_JOBS_KEPT = 4

_received: dict[str, Job] = {}
"""On a pool's worker, the latest jobs by name."""


def require_executor(executor: Any) -> None:
    if not callable(getattr(executor, "submit", None)):
        raise DTypeError(
            f"einsum's executor is a dask.distributed Client or a concurrent.futures executor, not {executor!r}"
        )


def results_from(executor: Any, job: Job, batches: Sequence[range]) -> Generator[Any, None, None]:
    """`job(batch)` for each batch. Only a few for each thread are under way or unread; closing cancels those."""
    distributed = sys.modules.get("distributed")
    is_dask = distributed is not None and isinstance(executor, distributed.Client)
    workers = _Cluster(executor, job) if is_dask else _Pool(executor, job)
    pending: deque[tuple[Any, range]] = deque()
    sent = 0
    try:
        for number in range(len(batches)):
            if number % _RECOUNT_EVERY == 0:
                ahead = _BATCHES_A_THREAD * workers.threads()
            while sent < min(number + ahead, len(batches)):
                pending.append((workers.submit(sent, batches[sent]), batches[sent]))
                sent += 1
            yield workers.result(*pending[0])
            pending.popleft()
    finally:
        workers.close([future for future, _ in pending])


class _Cluster:
    """A Dask cluster. The job is the result of a task, which Dask can run again; scattered data die with a worker."""

    def __init__(self, client: Any, job: Job) -> None:
        self._client, self._name = client, uuid.uuid4().hex
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._job = client.submit(_itself, job, key=f"einsum-operands-{self._name}")

    def threads(self) -> int:
        # A cluster that is still in a queue, or that grows on demand, must be offered more than it can run.
        return sum(self._client.nthreads().values()) + 1

    def submit(self, number: int, batch: range) -> Any:
        return self._client.submit(_run, self._job, batch, key=(f"einsum-slices-{self._name}", number))

    def result(self, future: Any, batch: range) -> Any:
        return future.result()

    def close(self, unread: list[Any]) -> None:
        if self._client.status == "running":
            self._client.cancel([*unread, self._job])


class _Pool:
    """A `concurrent.futures` executor. It cannot address a worker, so one that lacks the job says so and is sent it."""

    def __init__(self, executor: Any, job: Job) -> None:
        self._executor, self._job, self._name = executor, job, uuid.uuid4().hex

    def threads(self) -> int:
        return getattr(self._executor, "_max_workers", None) or os.cpu_count() or 1

    def submit(self, number: int, batch: range) -> Any:
        return self._executor.submit(_run_named, self._name, self._job if number < self.threads() else None, batch)

    def result(self, future: Any, batch: range) -> Any:
        result = future.result()
        if result is None:
            return self._executor.submit(_run_named, self._name, self._job, batch).result()
        return result

    def close(self, unread: list[Any]) -> None:
        for future in unread:
            future.cancel()
        _forget(self._name)
        with suppress(RuntimeError):  # The pool is broken or shut down, and its workers have gone.
            for _ in range(self.threads()):
                self._executor.submit(_forget, self._name)


def _itself(job: Job) -> Job:
    return job


def _run(job: Job, batch: range) -> Any:
    return job(batch)


def _run_named(name: str, job: Job | None, batch: range) -> Any:
    job = _received.get(name) if job is None else _received.setdefault(name, job)
    for old in list(_received)[:-_JOBS_KEPT]:
        _forget(old)
    return None if job is None else job(batch)


def _forget(name: str) -> None:
    _received.pop(name, None)
