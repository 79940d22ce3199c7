"""The one row that says how far the store and its indexes have come."""

from typing import Final

import msgspec
from xxhash import xxh32_intdigest as xxh32

from .database import Database, to_json

SHARD_BITS: Final = 9  # the leading bits of a request's hash that name its shard

# The end of a procedure that takes `Progress.arguments()`. A commit leaves `expiries` alone, to
# dirty fewer pages, so this brings it up to date, and drops the commits that hold no receipt.
SAVE_PROGRESS: Final = """
    DELETE FROM commits
    WHERE number > (SELECT json_extract(body, '$.number') FROM progress) AND hashes = '[]';
    INSERT OR REPLACE INTO expiries SELECT number, expires FROM commits
    WHERE number > (SELECT json_extract(body, '$.number') FROM progress);
    UPDATE progress SET body = NEW.progress, checksum = NEW.progress_checksum;
"""


class Progress(msgspec.Struct):
    identity: str
    # The last commit and the last position. Rows of `commits` carry both on between saves.
    number: int = 0
    position: int = 0
    # The stream and log indexes hold every record up to here, and so many after it were removed.
    indexed: int = 0
    removed: int = 0
    # For each shard of the request index, the last commit whose hashes are in the table.
    shards: list[int] = msgspec.field(default_factory=lambda: [0] * (1 << SHARD_BITS))
    next_shard: int = 0
    hashes_written: int = 0
    next_purge: int = 0

    def arguments(self) -> tuple[str, int]:
        body = to_json(self)
        return body, xxh32(body.encode())


def read_progress(database: Database) -> Progress:
    match database.execute("SELECT CAST(body AS BLOB), checksum FROM progress").fetchall():
        case [(bytes(body), stored)] if xxh32(body) == stored:
            return msgspec.json.decode(body, type=Progress)
    raise database.damaged("the row of table progress is missing or fails its checksum")
