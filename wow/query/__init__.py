"""Read an application's committed state from other processes."""

from ._client import Client, open_client
from ._errors import DisconnectedError, QueryError, RequestError, UnknownKey
from ._results import Match, Page, Versioned
from ._server import Server, open_server
from ._statistics import Statistics

__all__ = [
    "Client",
    "DisconnectedError",
    "Match",
    "Page",
    "QueryError",
    "RequestError",
    "Server",
    "Statistics",
    "UnknownKey",
    "Versioned",
    "open_client",
    "open_server",
]

# Tracebacks should show the name to import, not where it happens to be defined.
for _error in (DisconnectedError, QueryError, RequestError, UnknownKey):
    _error.__module__ = __name__
del _error
