"""The PostgreSQL store inside one transaction. Importing this imports psycopg."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from .._stores.postgres import SingleLinkStore, parse_url
from .._stores.protocol import Store


@contextmanager
def in_one_transaction(url: str, *, read_only: bool) -> Iterator[Store]:
    """For one thread. A writer has the store to itself, and commits only if the block ends well."""
    with closing(SingleLinkStore(parse_url(url), read_only=read_only)) as store:
        if not read_only:
            store.join(alone=True)
        with store.transaction():
            yield store
