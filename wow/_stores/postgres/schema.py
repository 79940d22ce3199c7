"""Creating the tables, and checking those that exist."""

from importlib.resources import files
from typing import Final

from psycopg import sql

from ..._errors import StoreError
from .address import Address
from .link import Connection

_MIGRATIONS: Final = ("tables.sql",)  # each takes the tables to the next format
FORMAT: Final = len(_MIGRATIONS)
TABLES: Final = ("counter", "records", "rows", "receipts", "nodes", "members", "leases", "messages")

_ADVICE: Final = "Run `wow create-tables` as a role that may create them."
_CONTENTS: Final = """
    SELECT relname FROM pg_namespace AS n LEFT JOIN pg_class ON relnamespace = n.oid
    WHERE nspname = %s
"""


def check(connection: Connection, address: Address) -> None:
    names = _names(connection, address)
    found = _format(connection, address, names)
    if not found:
        raise StoreError(f"{address} has none of wow's tables. {_ADVICE}")
    if found < FORMAT:
        raise StoreError(f"{address} has tables of format {found}, not {FORMAT}. {_ADVICE}")
    if missing := [table for table in TABLES if table not in names]:
        raise StoreError(f"{address} lacks the table {missing[0]}. Restore it from a backup.")


def migrate(connection: Connection, address: Address) -> None:
    """Bring the tables up to date. If they are, this runs no DDL and takes no lock."""
    if _format(connection, address, _names(connection, address)) == FORMAT:
        return
    # Taken before the transaction, which then starts with a fresh view of the server's catalogs.
    lock = "SELECT pg_advisory_{}(hashtextextended('wow tables ' || %s, 0))"
    connection.execute(lock.format("lock"), [address.schema])
    with connection.transaction():
        names = _names(connection, address)
        if not names:
            connection.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(address.schema)))
        for name in _MIGRATIONS[_format(connection, address, names) :]:
            connection.execute(files(__package__).joinpath(name).read_bytes())
        connection.execute("DELETE FROM wow_format")
        connection.execute("INSERT INTO wow_format VALUES (%s)", [FORMAT])
    connection.execute(lock.format("unlock"), [address.schema])


def _names(connection: Connection, address: Address) -> set[str | None]:
    """Nothing if there is no schema, and just None if it is empty."""
    return {name for (name,) in connection.execute(_CONTENTS, [address.schema])}


def _format(connection: Connection, address: Address, names: set[str | None]) -> int:
    if "wow_format" not in names:
        if any(names):
            raise StoreError(
                f"{address} holds tables that are not wow's. Give wow a schema of its own, with "
                "?schema= in the URL."
            )
        return 0
    query = sql.SQL("SELECT max(format) FROM {}.wow_format").format(sql.Identifier(address.schema))
    found: int = connection.execute(query).fetchall()[0][0] or 0
    if found > FORMAT:
        raise StoreError(
            f"{address} has tables of format {found}, and this wow reads up to {FORMAT}. Upgrade "
            "wow."
        )
    return found
