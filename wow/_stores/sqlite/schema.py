"""The tables of a store, and the marks in the file's header that say what it is."""

from typing import Final

FORMAT: Final = 1
STORE_ID: Final = int.from_bytes(b"wowS")
BACKUP_ID: Final = int.from_bytes(b"wowB")
PAGE_SIZE: Final = 4096

# Only the store's own connection has a function of this name, so no other can delete a row.
DELETION_PERMIT: Final = "only_wow_may_delete_rows"

# A checksum vouches for what a search finds, but not for what it misses: one damaged key, pointer
# or count in a B-tree can hide an entry. So keys are kept again in a *witness*, which must agree.
DEFINITIONS: Final = (
    "CREATE TABLE progress (body TEXT, checksum INTEGER)",
    "CREATE TABLE records (position INTEGER PRIMARY KEY, checksum INTEGER, head TEXT, body TEXT)",
    "CREATE TABLE stream_index (log INTEGER, id TEXT, first INTEGER, chunk TEXT,"
    " PRIMARY KEY (log, id, first)) WITHOUT ROWID",
    "CREATE INDEX stream_witness ON stream_index (log, id, first)",
    "CREATE TABLE log_index (log INTEGER, last INTEGER, size INTEGER, chunk TEXT,"
    " PRIMARY KEY (log, last)) WITHOUT ROWID",
    "CREATE INDEX log_witness ON log_index (log, last, size)",
    "CREATE TABLE rows (space TEXT, key BLOB, checksum INTEGER, value TEXT)",
    "CREATE UNIQUE INDEX rows_by_key ON rows (space, key)",
    "CREATE INDEX row_witness ON rows (space, key)",
    f"CREATE TRIGGER row_guard BEFORE DELETE ON rows WHEN 0 BEGIN SELECT {DELETION_PERMIT}(); END",
    "CREATE TABLE commits (number INTEGER PRIMARY KEY, position INTEGER, expires REAL,"
    " checksum INTEGER, hashes TEXT, receipts_checksum INTEGER, receipts BLOB)",
    "CREATE TABLE expiries (number INTEGER PRIMARY KEY, expires REAL)",
    "CREATE INDEX expiries_by_time ON expiries (expires)",
    "CREATE TABLE requests (hash INTEGER, number INTEGER, PRIMARY KEY (hash, number))"
    " WITHOUT ROWID",
    "CREATE TABLE request_sums (bucket INTEGER PRIMARY KEY, total INTEGER)",
)
TABLES: Final = f"""
PRAGMA application_id = {STORE_ID};
PRAGMA user_version = {FORMAT};
{";".join(DEFINITIONS)};
"""

# For people and their tools. The store itself never looks inside a body.
EVENTS_VIEW: Final = """
CREATE VIEW events AS SELECT
    position,
    (
        SELECT CAST(key AS TEXT) FROM rows
        WHERE space = 'programs' AND json_extract(value, '$.number') = json_extract(head, '$[0]')
    ) AS program,
    json_extract(head, '$[1]') AS id,
    json_extract(head, '$[2]') AS version,
    json_extract(body, '$[2]') AS at,
    json_extract(body, '$[4]."$type"') AS type,
    json_extract(body, '$[4]') AS data,
    json_extract(body, '$[5]') AS request_id,
    json_extract(body, '$[6]') AS sender
FROM records WHERE json_extract(head, '$[2]') > 0;
"""
