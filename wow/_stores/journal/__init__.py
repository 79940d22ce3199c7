"""The store on a journal: commits are appended as they come, and later folded into blocks."""

from .store import JournalStore

__all__ = ["JournalStore"]
