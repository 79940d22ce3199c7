"""The store on a journal: commits are appended as they come, and later folded into volumes."""

from .store import JournalStore

__all__ = ["JournalStore"]
