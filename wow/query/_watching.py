"""The client's end of a watch."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import trio

from .._errors import WowError
from ._link import Reply
from ._results import Versioned, read_reply
from ._statistics import Tally

T = TypeVar("T")


class LatestValues(Generic[T]):
    """Holds only the latest value, so a slow reader holds up neither memory nor the connection."""

    def __init__(self, load: Callable[[Any], T], tally: Tally, began: float) -> None:
        self._load = load
        self._tally = tally
        self._began: float | None = began
        self._latest: Reply | None = None
        self._error: WowError | None = None
        self._readers = trio.lowlevel.ParkingLot()

    def deliver(self, reply: Reply) -> None:
        if isinstance(reply, WowError):
            if self._error is None:
                self._tally.failed()
                self.end(reply)
            return
        if self._began is not None:
            self._tally.succeeded(self._began)
        self._began, self._latest = None, reply
        self._readers.unpark_all()

    def end(self, error: WowError) -> None:
        self._error = error
        self._readers.unpark_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Versioned[T | None]:
        await trio.lowlevel.checkpoint()
        while (reply := self._error if self._latest is None else self._latest) is None:
            await self._readers.park()
        self._latest = None
        result = read_reply(reply, Versioned)
        return Versioned(result.version, self._load(result.value) if result.version else None)
