"""The chores that callers ask of an id. They have names, so that any node can ask for them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, NamedTuple

from .._model import chores, step
from .._model.context import Context
from .._model.ledger import Standing
from .._model.step import Step
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment


class _Errand(NamedTuple):
    chore: Callable[["Deployment", Standing, Context], Step]
    verdict: Callable[
        [Standing, Standing], bool
    ]  # all that its caller is told, from before and after


def _changed_ledger(before: Standing, after: Standing) -> bool:
    return after.ledger is not before.ledger


def _erase(deployment: "Deployment", before: Standing, ctx: Context) -> Step:
    return step.erase(deployment.program, before, deployment.kernel.new_life())


_ERRANDS: Final = {
    "erase": _Errand(_erase, lambda before, _: bool(before.version)),
    "reindex": _Errand(lambda it, *rest: step.reindex(it.program, *rest), _changed_ledger),
    "resume": _Errand(lambda _, before, __: chores.resume(before), _changed_ledger),
    "discard": _Errand(lambda it, *rest: chores.discard(it.program, *rest), _changed_ledger),
    "is suspended": _Errand(
        lambda _, before, __: Step(before), lambda _, after: after.ledger.defect is not None
    ),
}


def post(deployment: "Deployment", id: str, name: str) -> Letter:
    letter = Letter(deployment.lane_of(id))
    assign(letter, deployment, name)
    return letter.post()


def assign(letter: Letter, deployment: "Deployment", name: str) -> None:
    chore = _ERRANDS[name].chore
    letter.errand, letter.erases = name, name == "erase"
    letter.chore = lambda before, ctx: chore(deployment, before, ctx)


def verdict(letter: Letter) -> bool:
    if letter.verdict is not None:
        return letter.verdict
    assert letter.errand and letter.before and letter.after
    return _ERRANDS[letter.errand].verdict(letter.before, letter.after)
