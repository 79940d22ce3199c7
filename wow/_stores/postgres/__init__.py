"""The PostgreSQL store, which several nodes can share. Importing it imports psycopg."""

from wow._stores.postgres.address import Address, parse_url
from wow._stores.postgres.store import PostgresStore, create_tables

__all__ = ["Address", "PostgresStore", "create_tables", "parse_url"]
