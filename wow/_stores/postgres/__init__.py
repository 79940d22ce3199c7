"""The PostgreSQL store, which several nodes can share. Importing it imports psycopg."""

from wow._stores.postgres.address import Address, parse_url
from wow._stores.postgres.store import PostgresStore, create_tables
from wow._stores.postgres.transaction import SingleLinkStore

__all__ = ["Address", "PostgresStore", "SingleLinkStore", "create_tables", "parse_url"]
