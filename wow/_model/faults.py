"""The errors of a step. Each names the program, the id and what to do next."""

from collections.abc import Callable
from typing import Any

from .._errors import AlreadyExists, DefectError, InvalidValueError, NotFound
from .program import AnyProgram


def call(program: AnyProgram, id: str, role: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the program that has no message to reject."""
    try:
        return function(*args)
    except Exception as error:
        raise defect(program, id, role, error) from error


def defect(program: AnyProgram, id: str, role: str, error: Exception) -> DefectError:
    problem = DefectError(
        f"{program.at(id)}: {role} raised {error!r}. Nothing was stored. Fix the program, or "
        "raise wow.Rejected where it takes a message that it means to refuse."
    )
    problem.__cause__ = error
    return problem


def invalid(program: AnyProgram, id: str, problem: object) -> InvalidValueError:
    return InvalidValueError(f"{program.at(id)}: {str(problem).rstrip('.')}. Nothing was stored.")


def not_found(program: AnyProgram, id: str) -> NotFound:
    return NotFound(f"{program.at(id)} does not exist. Check the id, or create it first.")


def already_exists(program: AnyProgram, id: str) -> AlreadyExists:
    return AlreadyExists(
        f"{program.at(id)} already exists. Use a new id, or the request id that created it."
    )
