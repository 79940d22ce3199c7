"""From a URL to the parameters of a connection, and to a name that is safe to show."""

import re
from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

# Without these, a connection whose other end has vanished would look healthy for hours.
_DEFAULTS: Final = {
    "application_name": "wow",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
_OURS: Final = {"schema": "wow", "patience": "60"}
_ENCODE: Final = "Percent-encode any @, /, ?, & or % in its parts."


@attrs.frozen
class Address:
    parameters: Mapping[str, Any] = attrs.field(repr=False)
    schema: str
    patience: float  # seconds for which a call goes on trying

    def __str__(self) -> str:
        host, port, database = (self.parameters.get(it, "") for it in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and ':'}{port}/{database}?schema={self.schema}"


def parse_url(url: str) -> Address:
    """No error quotes the URL, or what libpq says of it, since either may hold the password."""
    # libpq would take the tail of such a password for the host or the database, which are shown.
    if "@" in re.sub(r"^\w+://([^@/?]*@)?", "", url):
        raise ValueError(f"the PostgreSQL URL has an @ out of place. {_ENCODE}")
    base, _, query = url.partition("?")
    ours, theirs = dict(_OURS), []
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name in ours:
            ours[name] = unquote(value)
        else:
            theirs.append(pair)
    try:
        parameters = conninfo_to_dict(f"{base}?{'&'.join(theirs)}")
    except (psycopg.Error, UnicodeError):
        parameters = None
    if parameters is None or "\0" in url:
        raise ValueError(f"the PostgreSQL URL is malformed, or has an unknown parameter. {_ENCODE}")
    # With no @ and host after it, libpq would take a password for the port.
    if not re.fullmatch(r"[0-9,]*", str(parameters.get("port", ""))):
        raise ValueError("the PostgreSQL URL's port is not a number. Is its @host missing?")
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", ours["schema"]):
        raise ValueError(
            "the PostgreSQL URL's schema must be up to 63 lower-case letters, digits and "
            "underscores, and not start with a digit or pg_."
        )
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", ours["patience"]) or not float(ours["patience"]):
        raise ValueError("the PostgreSQL URL's patience must be a number of seconds above 0.")
    return Address(_DEFAULTS | parameters, ours["schema"], float(ours["patience"]))
