"""Calls functions on the shards that workers hold, at the cost of one message each way.

A scheduler task takes milliseconds, so each shard has a Dask connection of its own, with the
cluster's security settings. The shard lives only as long as that connection: however the client
ends, nothing stays on the worker.
"""

from __future__ import annotations

import asyncio
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from distributed.comm import connect
from distributed.core import clean_exception, error_message

from maxmargin.backends.cluster.messages import packed
from maxmargin.backends.cluster.shard import Shard

_HANDLER = "maxmargin_shard"


class WorkerLost(ConnectionError):
    """A worker has gone, and its shard with it."""


class Crew:
    """The workers of one fit. A member is known by its address."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._comms: dict[str, Any] = {}
        self.members: list[str] = []
        #: For each function asked: its calls, bytes and seconds, and the seconds that the slowest
        #: member spent computing.
        self.traffic: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def enlist(self, keys: Mapping[str, str]) -> None:
        """Makes a shard on each of these workers, from the task result that it holds."""
        try:
            self._client.run(_install, workers=list(keys))
        except (OSError, KeyError) as error:
            raise WorkerLost(str(error)) from error
        self.members = list(keys)
        self._wait(self._connect(keys))

    def ask(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """``function(shard, *arguments)`` on every member."""
        return self.ask_each(function, dict.fromkeys(self.members, arguments))

    def ask_each(
        self, function: Callable[..., Any], arguments: Mapping[str, Sequence[Any]]
    ) -> list[Any]:
        """``function(shard, *own)`` on the members named, each with arguments of its own."""
        started = time.perf_counter()
        requests = {member: packed((function, own)) for member, own in arguments.items()}
        replies = self._wait(self._exchange(requests))
        for reply in replies:
            if "exception" in reply:
                _, error, traceback = clean_exception(**reply)
                assert error is not None
                raise error.with_traceback(traceback)
        results = [pickle.loads(reply["result"]) for reply in replies]
        traffic = self.traffic[function.__name__]
        traffic["calls"] += 1
        traffic["bytes"] += sum(map(len, requests.values()))
        traffic["bytes"] += sum(len(reply["result"]) for reply in replies)
        traffic["seconds"] += time.perf_counter() - started
        traffic["computing"] += max((reply["seconds"] for reply in replies), default=0.0)
        return results

    def close(self) -> None:
        for comm in self._comms.values():
            self._client.loop.add_callback(comm.abort)

    def _wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)
        try:
            while True:
                # A signal delivered to another thread does not wake this one.
                with suppress(TimeoutError):
                    error = future.exception(timeout=0.1)
                    break
                if self._client.status == "closed":
                    raise RuntimeError("The Dask client was closed in the middle of the fit.")
        finally:
            future.cancel()
        if isinstance(error, OSError):
            raise WorkerLost(str(error)) from error
        return future.result()

    async def _connect(self, keys: Mapping[str, str]) -> None:
        for member, key in keys.items():
            comm = self._comms[member] = await connect(member, **self._client.connection_args)
            await comm.write({"op": _HANDLER, "key": key, "reply": False, "close": True})
            await comm.read()

    async def _exchange(self, requests: Mapping[str, bytes]) -> list[dict[str, Any]]:
        for member, request in requests.items():
            await self._comms[member].write({"request": request})
        return [await self._comms[member].read() for member in requests]


def _install(dask_worker: Any) -> None:
    async def serve(comm: Any, key: str) -> None:
        await _serve(comm, Shard(dask_worker.data[key], dask_worker.state.nthreads))

    dask_worker.handlers[_HANDLER] = serve


async def _serve(comm: Any, shard: Shard) -> None:
    # Off the event loop, which must go on sending heartbeats, and see the connection close.
    thread = ThreadPoolExecutor(1, "maxmargin-shard")

    async def answer(request: bytes) -> None:
        reply = await asyncio.wrap_future(thread.submit(_run, shard, request))
        with suppress(OSError):
            await comm.write(reply)

    answering = None
    try:
        await comm.write({})
        while True:
            answering = asyncio.ensure_future(answer((await comm.read())["request"]))
    except OSError:
        shard.control.cancelled.set()
        if answering is not None:
            await answering
    finally:
        thread.shutdown(wait=False)
        vars(shard).clear()  # tracebacks may outlive the connection


def _run(shard: Shard, request: bytes) -> Mapping[str, Any]:
    started = time.perf_counter()
    try:
        function, arguments = pickle.loads(request)
        result = packed(function(shard, *arguments))
    except BaseException as error:  # anything unanswered would leave the client waiting
        return error_message(error)
    return {"result": result, "seconds": time.perf_counter() - started}
