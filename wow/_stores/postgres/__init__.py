"""The PostgreSQL store, which several nodes can share. Importing it imports psycopg."""

from .address import Address, parse_url
from .store import PostgresStore, create_tables
from .transaction import SingleLinkStore

__all__ = ["Address", "PostgresStore", "SingleLinkStore", "create_tables", "parse_url"]
