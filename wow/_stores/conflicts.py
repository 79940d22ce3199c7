"""Which changes of a group are not stored. Every store follows this one rule."""

from collections.abc import Collection, Mapping, Sequence

from .protocol import Change, Receipt, RequestKey


def conflicts_among(
    changes: Sequence[Change],
    live: Mapping[RequestKey, Receipt | None],
    lost: Collection[int] = (),
    withdrawn: Collection[int] = (),
) -> dict[int, Receipt | None]:
    """`Commit.conflicts`, from the live receipts, the lost epochs and the withdrawn tickets."""
    conflicts = {}
    held_back = set()
    for index, change in enumerate(changes):
        owner = change.program, change.id
        receipt = None if change.request is None else live.get((*owner, change.request))
        is_withdrawn = change.answer is not None and change.answer[0] in withdrawn
        if receipt or is_withdrawn or change.lease in lost or owner in held_back:
            conflicts[index] = receipt
            if change.id:  # Changes of no id do not rest on each other.
                held_back.add(owner)
    return conflicts
