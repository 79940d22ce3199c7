"""Which changes of a group are not stored. Every store follows this one rule."""

from collections.abc import Collection, Mapping, Sequence

from .protocol import Change, Conflicts, Receipt, RequestKey


def requests_of(changes: Sequence[Change]) -> list[RequestKey]:
    return [(it.program, it.id, request) for it in changes for request in it.receipts]


def conflicts_among(
    changes: Sequence[Change],
    live: Mapping[RequestKey, Receipt | None],
    lost: Collection[int] = (),
    withdrawn: Collection[int] = (),
) -> Conflicts:
    """`Commit.conflicts`, from the live receipts, the lost epochs and the withdrawn tickets."""
    conflicts = {}
    held_back = set()
    for index, change in enumerate(changes):
        owner = change.program, change.id
        found = {it: receipt for it in change.receipts if (receipt := live.get((*owner, it)))}
        is_withdrawn = change.answer is not None and change.answer[0] in withdrawn
        if found or is_withdrawn or change.lease in lost or owner in held_back:
            conflicts[index] = found
            if change.id:  # Changes of no id do not rest on each other.
                held_back.add(owner)
    return conflicts
