"""What an operator can have the server do."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from .._errors import ClosedError, DefinitionError, NotFound
from .._runtime.health import Health
from .._runtime.reading.consumers import Consumers
from .._runtime.runtime import Runtime
from . import _requests as requests
from ._errors import RequestError
from ._exposure import Exposure


async def resume(exposure: Exposure, request: requests.Resume) -> str:
    return await exposure.handle.resume(exposure.check_id(request.id))


async def discard(exposure: Exposure, request: requests.Discard) -> str:
    return await exposure.handle.discard(exposure.check_id(request.id))


async def erase(exposure: Exposure, request: requests.Erase) -> bool:
    return await exposure.handle.erase(exposure.check_id(request.id), compact=request.compact)


async def resume_parked(exposure: Exposure, request: requests.ResumeParked) -> int:
    id = None if request.id is None else exposure.check_id(request.id)
    with _consumers(exposure, request) as consumers:
        return await consumers.resume(request.consumer, id)


async def skip_parked(exposure: Exposure, request: requests.SkipParked) -> bool:
    with _consumers(exposure, request) as consumers:
        return await consumers.skip(request.consumer, exposure.check_id(request.id))


async def reset_consumer(exposure: Exposure, request: requests.ResetConsumer) -> None:
    with _consumers(exposure, request) as consumers:
        await consumers.reset(request.consumer, to=request.to)


async def remove_consumer(exposure: Exposure, request: requests.RemoveConsumer) -> None:
    with _consumers(exposure, request) as consumers:
        await consumers.remove(request.consumer)


async def sweep(exposure: Exposure, request: requests.Sweep) -> None:
    await _open_runtime(exposure).sweep()


async def compact(exposure: Exposure, request: requests.Compact) -> None:
    await _open_runtime(exposure).compact()


async def health(exposure: Exposure, request: requests.Health) -> Health:
    return exposure.runtime.health()


def _open_runtime(exposure: Exposure) -> Runtime:
    if not exposure.deployment.kernel.is_open:
        raise ClosedError
    return exposure.runtime


@contextmanager
def _consumers(exposure: Exposure, request: requests.ConsumerRequest) -> Iterator[Consumers]:
    name = exposure.check_id(request.consumer, "the consumer's name")
    subject = f"{exposure.program.name}'s consumer {reprlib.repr(name)}"
    try:
        yield exposure.handle.consumers
    except NotFound:
        raise RequestError("unknown_consumer", f"{subject} does not exist.") from None
    except trio.BusyResourceError:
        problem = f"{subject} is running. Stop it, or the application, first."
        raise RequestError("consumer_running", problem) from None
    except DefinitionError as error:
        raise RequestError("topic_pruned", str(error)) from None
