"""Calls that the loop does not wait for."""

import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

Result = TypeVar("Result")


class BackgroundCalls:
    """One thread makes the calls in order. Their results and errors come back in that order, in the caller's thread."""

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="ablate-scheduler")
        self._pending: deque[tuple[futures.Future[Any], Callable[[Any], None]]] = deque()

    def call(self, function: Callable[[], Result], then: Callable[[Result], None], wait: bool) -> None:
        """With `wait`, the caller's own thread makes it, where a signal or a debugger can stop it."""
        if wait:
            self.deliver()
            then(function())
        else:
            self._pending.append((self._thread.submit(function), then))

    def deliver(self, deadline: float | None = None) -> None:
        """The results that are ready by then, on the monotonic clock. By default all."""
        while self._pending:
            future, then = self._pending[0]
            if not futures.wait([future], deadline and max(deadline - time.monotonic(), 0)).done:
                return
            self._pending.popleft()
            then(future.result())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
