"""Life beside asyncio: its libraries under a Trio application, and wow under an asyncio one."""

from ._callbacks import from_asyncio, open_loop
from ._hosting import from_trio, open_runtime

__all__ = ["from_asyncio", "from_trio", "open_loop", "open_runtime"]
