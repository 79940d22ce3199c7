"""The state cache, which keeps what passivated activations knew."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final, TypeAlias

import msgspec

from .._model.ledger import Standing
from .._stores.protocol import Receipt

Address: TypeAlias = tuple[int, str]  # program number, id

# Estimates, from measuring CPython: small objects are several times the size of their JSON.
_BYTES_PER_ENTRY: Final = 700
_BYTES_PER_RECEIPT: Final = 220
_BYTES_PER_WORK: Final = 500
_BYTES_PER_JSON_BYTE: Final = 4


class Memory(msgspec.Struct, gc=False):
    """What is known of an id without asking the store."""

    standing: Standing  # as committed
    recent: dict[bytes, Receipt]  # a ring of the latest requests, oldest first
    snapshot_due: float  # the version at which to take the next one
    size: int = 0

    def estimate_size(self, state_json_bytes: int) -> None:
        size = _BYTES_PER_ENTRY + _BYTES_PER_JSON_BYTE * state_json_bytes
        for entry in self.standing.ledger.work.values():
            size += _BYTES_PER_WORK + len(entry.value)
        for request, receipt in self.recent.items():
            size += _BYTES_PER_RECEIPT + len(request) + len(receipt.body)
        self.size = size


class StateCache:
    def __init__(self, max_bytes: float, max_count: float) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._memories: OrderedDict[Address, Memory] = OrderedDict()
        self.bytes = 0
        self.hits = 0
        self.misses = 0

    def __len__(self) -> int:
        return len(self._memories)

    def take(self, address: Address) -> Memory | None:
        memory = self._memories.pop(address, None)
        if memory is None:
            self.misses += 1
        else:
            self.hits += 1
            self.bytes -= memory.size
        return memory

    def peek(self, address: Address) -> Memory | None:
        memory = self._memories.get(address)
        if memory is not None:
            self._memories.move_to_end(address)
        return memory

    def drop(self, program: int, is_stale: Callable[[str], bool]) -> None:
        for address in [it for it in self._memories if it[0] == program and is_stale(it[1])]:
            self.bytes -= self._memories.pop(address).size

    def put(self, address: Address, memory: Memory) -> None:
        if memory.size > self._max_bytes:
            return
        if address in self._memories:
            self.bytes -= self._memories[address].size
        self._memories[address] = memory
        self.bytes += memory.size
        while self.bytes > self._max_bytes or len(self._memories) > self._max_count:
            self.bytes -= self._memories.popitem(last=False)[1].size
