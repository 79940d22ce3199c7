"""A connection's unsent replies, which leave together in as few writes as possible."""

from typing import Final

import trio

_FULL_BYTES: Final = 256 * 1024


class Outbox:
    def __init__(self) -> None:
        self.is_full = False
        self._unsent = bytearray()
        self._closed = False
        self._writer = trio.lowlevel.ParkingLot()
        self._waiting_for_room = trio.lowlevel.ParkingLot()

    def put(self, frame: bytes) -> None:
        if not self._unsent:
            self._writer.unpark()
        self._unsent += frame
        self.is_full = len(self._unsent) >= _FULL_BYTES

    async def wait_for_room(self) -> None:
        """There is still room on return, until the caller's next checkpoint."""
        while self.is_full:
            await self._waiting_for_room.park()

    def close(self) -> None:
        """Have `write_to` return once all is sent."""
        self._closed = True
        self._writer.unpark()

    async def write_to(self, stream: trio.abc.SendStream) -> None:
        while self._unsent or not self._closed:
            if not self._unsent:
                await self._writer.park()
                continue
            sending, self._unsent, self.is_full = self._unsent, bytearray(), False
            self._waiting_for_room.unpark_all()
            await stream.send_all(sending)
