"""Exit codes, and how an error becomes one."""

import enum
import re
from typing import Final

import click

from .._errors import (
    CorruptStoreError,
    DefinitionError,
    InvalidValueError,
    NotFound,
    OutcomeUnknown,
    WowError,
)
from .._transfer.lines import BadExportError
from .._transfer.whole import OccupiedError
from .text import printable


class Exit(enum.IntEnum):
    OK = 0
    PROBLEM_FOUND = 1
    USAGE = 2
    NOT_FOUND = 3
    DAMAGED = 4
    UNAVAILABLE = 5
    REFUSED = 6
    OUTCOME_UNKNOWN = 7
    INTERRUPTED = 130


class Failure(Exception):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


_CODES: Final[dict[type[Exception], Exit]] = {
    click.ClickException: Exit.USAGE,
    InvalidValueError: Exit.USAGE,
    DefinitionError: Exit.PROBLEM_FOUND,
    NotFound: Exit.NOT_FOUND,
    CorruptStoreError: Exit.DAMAGED,
    BadExportError: Exit.DAMAGED,
    OccupiedError: Exit.REFUSED,
    OutcomeUnknown: Exit.OUTCOME_UNKNOWN,
    WowError: Exit.UNAVAILABLE,
    OSError: Exit.UNAVAILABLE,
}

# An argument in the wrong place is quoted in its error, even after it has been taken for a path.
_PASSWORD: Final = re.compile(
    r"(:/+[^:/@\s]*:).*(?=@)|(password\s*=\s*)(?:'[^']*'|[^\s&]+)", re.IGNORECASE
)


def report(error: Exception) -> Exit | None:
    """Tell the user, unless the error is a bug."""
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
        return Exit.USAGE
    if isinstance(error, click.Abort):
        click.echo("Interrupted.", err=True)
        return Exit.INTERRUPTED
    if isinstance(error, Failure):
        code = error.code
    elif codes := [code for kind, code in _CODES.items() if isinstance(error, kind)]:
        code = codes[0]
    else:
        return None
    message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    if isinstance(error, click.UsageError) and error.ctx is not None:
        message += f"\nTry '{error.ctx.command_path} --help'."
    message = printable(_PASSWORD.sub(r"\1\2***", message), lines=True)
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {message}", err=True)
    return code
