"""Runs work in threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_TRANSFERS = 8


def in_thread(function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    # Not an executor: Python joins its threads at exit, and these may wait on a socket.
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        return list(pool.map(function, items))
