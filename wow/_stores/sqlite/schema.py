"""The tables of a store, and the marks in the file's header that say what it is."""

from typing import Final

FORMAT: Final = 1
STORE_ID: Final = int.from_bytes(b"wowS")
BACKUP_ID: Final = int.from_bytes(b"wowB")
PAGE_SIZE: Final = 4096

TABLES: Final = f"""
PRAGMA application_id = {STORE_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE progress (body TEXT, checksum INTEGER);
CREATE TABLE records (
    position INTEGER PRIMARY KEY, log INTEGER, id TEXT, version INTEGER, body TEXT, checksum INTEGER
);
CREATE TABLE stream_index (
    log INTEGER, id TEXT, first INTEGER, positions TEXT, checksum INTEGER,
    PRIMARY KEY (log, id, first)
) WITHOUT ROWID;
CREATE TABLE log_index (
    log INTEGER, last INTEGER, positions TEXT, checksum INTEGER, PRIMARY KEY (log, last)
) WITHOUT ROWID;
CREATE TABLE rows (space TEXT, key BLOB, checksum INTEGER, value TEXT);
CREATE UNIQUE INDEX rows_by_key ON rows (space, key);
CREATE TABLE commits (
    number INTEGER PRIMARY KEY, position INTEGER, expires REAL, checksum INTEGER, hashes TEXT,
    receipts_checksum INTEGER, receipts BLOB
);
CREATE TABLE expiries (number INTEGER PRIMARY KEY, expires REAL);
CREATE INDEX expiries_by_time ON expiries (expires);
CREATE TABLE young_requests (
    hash INTEGER, number INTEGER, PRIMARY KEY (hash, number)
) WITHOUT ROWID;
CREATE TABLE old_requests (hash INTEGER, number INTEGER, PRIMARY KEY (hash, number)) WITHOUT ROWID;
"""

# For people and their tools. The store itself never looks inside a body.
EVENTS_VIEW: Final = """
CREATE VIEW events AS SELECT
    position,
    (
        SELECT CAST(key AS TEXT) FROM rows
        WHERE space = 'programs' AND json_extract(value, '$.number') = log
    ) AS program,
    id,
    version,
    json_extract(body, '$[2]') AS at,
    json_extract(body, '$[4]."$type"') AS type,
    json_extract(body, '$[4]') AS data,
    json_extract(body, '$[5]') AS request_id,
    json_extract(body, '$[6]') AS sender
FROM records WHERE version > 0;
"""
