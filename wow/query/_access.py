"""Who may connect, and to do what."""

import enum
import hmac
import ipaddress

import attrs

from .._limits import encode_name
from ._errors import DisconnectedError
from ._requests import Hello


class Role(enum.Enum):
    STRANGER = enum.auto()
    READER = enum.auto()
    OPERATOR = enum.auto()


def is_loopback(host: str) -> bool:
    """No name is looked up: what it resolves to could change after this check."""
    if not isinstance(host, str):
        raise TypeError(f"host must be a str, got {host!r}")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_port(port: int) -> None:
    if type(port) is not int or not 0 <= port <= 65535:
        raise ValueError(f"port must be an int from 0 to 65535, got {port!r}")


@attrs.frozen(repr=False)
class Tokens:
    token: str | None
    operator_token: str | None

    def __attrs_post_init__(self) -> None:
        for name, token in attrs.asdict(self).items():
            if token is not None:
                if not isinstance(token, str):
                    raise TypeError(f"{name} must be a str, got {type(token).__name__}")
                encode_name(name, token)

    @property
    def first_role(self) -> Role:
        return Role.READER if self.token is None else Role.STRANGER

    def admit(self, hello: Hello) -> Role:
        if hello.operator_token is not None:
            if not _matches(hello.operator_token, self.operator_token):
                raise refused_token("The operator's token is wrong, or the server has none.")
            return Role.OPERATOR
        if self.token is not None and not _matches(hello.token or "", self.token):
            raise refused_token("The token is wrong or missing.")
        return Role.READER


def refused_token(message: str) -> DisconnectedError:
    return DisconnectedError("refused_token", message)


def _matches(given: str, expected: str | None) -> bool:
    return expected is not None and hmac.compare_digest(given.encode(), expected.encode())
