"""A segmented, transactional, compacting log of checksummed records. See docs/journal.md."""

from ._core import BlockingJournal, FoundTransaction, Record, Statistics
from ._disk import Disk, File
from ._options import Options
from ._snapshot import Snapshot
from ._trio import Journal, Transaction, open_journal

__all__ = [
    "BlockingJournal",
    "Disk",
    "File",
    "FoundTransaction",
    "Journal",
    "Options",
    "Record",
    "Snapshot",
    "Statistics",
    "Transaction",
    "open_journal",
]
