"""Reaching a running application, through its query server."""

import os
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Final, TypeVar
from urllib.parse import urlsplit

import attrs
import trio

from .exits import Exit, Failure

if TYPE_CHECKING:
    from ..query import Client

T = TypeVar("T")

TOKEN_VARIABLE: Final = "WOW_OPERATOR_TOKEN"

_EXITS: Final = {
    "bad_request": Exit.USAGE,
    "unknown_key": Exit.NOT_FOUND,
    "unknown_program": Exit.NOT_FOUND,
    "unknown_consumer": Exit.NOT_FOUND,
    "refused_token": Exit.REFUSED,
    "forbidden": Exit.REFUSED,
    "consumer_running": Exit.REFUSED,
    "topic_pruned": Exit.REFUSED,
    "connection_lost": Exit.OUTCOME_UNKNOWN,
    "outcome_unknown": Exit.OUTCOME_UNKNOWN,
}


@attrs.frozen
class Server:
    host: str
    port: int
    ssl_context: ssl.SSLContext | None
    token: str = attrs.field(repr=False)
    timeout: float

    @classmethod
    def at(
        cls, address: str, token_file: Path | None, ca_file: Path | None, timeout: float
    ) -> "Server":
        from ..query._access import is_loopback

        try:
            url = urlsplit(address)
            host, port = url.hostname, url.port
        except ValueError:
            host = port = None
        if not host or not port or url.username is not None or url.query or url.path.strip("/"):
            raise Failure(Exit.USAGE, "A server is just wow://HOST:PORT, or wow+tls://HOST:PORT.")
        tls = ssl.create_default_context(cafile=ca_file) if url.scheme == "wow+tls" else None
        if tls is None and (ca_file or not is_loopback(host)):
            problem = "Any host but loopback, and --ca-file, need TLS. Use wow+tls://HOST:PORT."
            raise Failure(Exit.USAGE, problem)
        if token_file is None:
            token = os.environ.get(TOKEN_VARIABLE)
        else:
            token = token_file.read_text("utf-8-sig", errors="replace").strip()
        if not token:
            problem = f"This needs the operator's token. Set {TOKEN_VARIABLE}, or use --token-file."
            raise Failure(Exit.REFUSED, problem)
        return cls(host, port, tls, token, timeout)

    def ask(self, call: "Callable[[Client], Awaitable[T]]") -> T:
        from ..query import QueryError, open_client

        async def ask() -> T:
            async with open_client(
                self.host, port=self.port, operator_token=self.token, ssl_context=self.ssl_context
            ) as client:
                with trio.fail_after(self.timeout):
                    return await call(client)

        try:
            return trio.run(ask)
        except QueryError as error:
            raise Failure(_EXITS.get(error.error, Exit.UNAVAILABLE), error.message) from None
        except trio.TooSlowError:
            problem = f"No answer came in {self.timeout:g} s. An action may still apply."
            raise Failure(Exit.OUTCOME_UNKNOWN, problem) from None
