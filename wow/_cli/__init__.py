"""The `wow` command. Rich and the query client load only once a command needs them."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from . import acting, keeping, looking
from .exits import Exit, report

_SECTIONS = {
    "Look at a store, running or stopped": looking.COMMANDS,
    "Act on an application": acting.COMMANDS,
    "Keep data safe": keeping.COMMANDS,
}


class _Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{it.name:{width}}", it.get_short_help_str(limit=80)) for it in commands]
                )


@click.group(
    cls=_Sectioned,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="wow")
def wow() -> None:
    """Look at, repair and move the data of a wow application.

    \b
    A STORE is a SQLite file, journal:DIRECTORY or postgresql://...
    A SERVER is its query server: wow://HOST:PORT or wow+tls://HOST:PORT
    """


def run(arguments: Sequence[str]) -> int:
    try:
        return wow.main(arguments, "wow", standalone_mode=False) or Exit.OK
    except Exception as error:
        if (code := report(error)) is None:
            raise
        return code


def main() -> NoReturn:
    arguments = sys.argv[1:]
    # These have scratch files to remove. Others run Trio, which an exception must not interrupt.
    if any(arguments[:1] == [command.name] for command in keeping.COMMANDS):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(arguments))
