"""The commands that change something, on a running application or on a stopped store."""

import math
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Final, Literal

import click

from .._runtime.runtime import Runtime
from .exits import Exit, Failure
from .looking import consumer_row
from .screen import Screen, json_option
from .server import TOKEN_VARIABLE, Server
from .stopped import Stopped
from .stores import SERVER_SCHEMES, id_argument, location, name, program_argument
from .text import counted

_FILE: Final = click.Path(exists=True, dir_okay=False, path_type=Path)

_yes_option: Final = click.option("--yes", "-y", is_flag=True, help="Do not ask to confirm.")
_consumer_option: Final = click.option(
    "--consumer", type=name, required=True, metavar="NAME", help="One of the program's consumers."
)


def _target(text: str) -> str:
    return text if text.startswith(SERVER_SCHEMES) else location(text)


def _action(where: str) -> Callable[[Callable[..., Exit | None]], click.Command]:
    """Make a command whose first argument is a `Server` or a `Stopped` store."""

    def decorate(act: Callable[..., Exit | None]) -> click.Command:
        @click.command()
        @click.argument("target", type=_target, metavar=where)
        @click.option(
            "--token-file",
            type=_FILE,
            help=f"Holds the operator's token, in place of ${TOKEN_VARIABLE}.",
        )
        @click.option("--ca-file", type=_FILE, help="The certificates to trust, for TLS.")
        @click.option(
            "--timeout",
            type=click.IntRange(1, 10**9),
            metavar="SECONDS",
            help="How long to wait for the server's answer. By default, for ever.",
        )
        @json_option
        @wraps(act)
        def command(
            target: str,
            token_file: Path | None,
            ca_file: Path | None,
            timeout: int | None,
            **arguments: Any,
        ) -> Exit | None:
            if target.startswith(SERVER_SCHEMES):
                return act(Server.at(target, token_file, ca_file, timeout or math.inf), **arguments)
            if where == "SERVER":
                raise _needs_the_application()
            return act(Stopped(target), **arguments)

        return command

    return decorate


def _needs_the_application() -> Failure:
    return Failure(
        Exit.REFUSED,
        "This needs the application's own code, so a store will not do. Start the application, "
        "and give its query server: wow://HOST:PORT.",
    )


@_action("SERVER|STORE")
@program_argument
@click.argument("id", type=name, required=False)
@click.option(
    "--consumer",
    type=name,
    metavar="NAME",
    help="Resume the id that this consumer has parked or, with no ID, all of them.",
)
def resume(
    target: Server | Stopped, program: str, id: str | None, consumer: str | None, screen: Screen
) -> Exit:
    """Try a suspended or parked id again.

    A suspended id needs the SERVER. A parked one can also be resumed in a stopped STORE.
    """
    if consumer is None:
        if id is None:
            raise click.UsageError("Give an ID, or --consumer.")
        if isinstance(target, Stopped):
            raise _needs_the_application()
        return _tell(screen, program, id, target.ask(lambda it: it.resume(program, id)))
    if isinstance(target, Server):
        count = target.ask(lambda it: it.resume_parked(program, consumer, id))
    else:
        with target.consumer(program, consumer) as stored:
            count = stored.resume(id, skip=False)
    if id is not None:
        return _tell(screen, program, id, "resumed" if count else "not parked")
    screen.result({"outcome": "resumed", "ids": count}, f"Resumed {counted(count, 'parked id')}.")
    return Exit.OK


@_action("SERVER")
@program_argument
@id_argument
def discard(server: Server, program: str, id: str, screen: Screen) -> Exit:
    """Drop the message that suspended an id."""
    return _tell(screen, program, id, server.ask(lambda it: it.discard(program, id)))


@_action("SERVER|STORE")
@program_argument
@id_argument
@_consumer_option
def skip(target: Server | Stopped, program: str, id: str, consumer: str, screen: Screen) -> Exit:
    """Drop the record on which a consumer parked an id."""
    if isinstance(target, Server):
        skipped = target.ask(lambda it: it.skip_parked(program, consumer, id))
    else:
        with target.consumer(program, consumer) as stored:
            skipped = bool(stored.resume(id, skip=True))
    return _tell(screen, program, id, "skipped" if skipped else "not parked")


@_action("SERVER|STORE")
@program_argument
@_consumer_option
@click.option(
    "--to", type=click.Choice(["beginning", "end"]), default="beginning", show_default=True
)
@_yes_option
def reset(
    target: Server | Stopped,
    program: str,
    consumer: str,
    to: Literal["beginning", "end"],
    yes: bool,
    screen: Screen,
) -> None:
    """Start a consumer that is not running afresh."""
    effect = "pass over all that it has not read" if to == "end" else "handle every record again"
    _confirm(yes, f"Consumer {consumer!r} of {program!r} will {effect}. Reset it?")
    if isinstance(target, Server):
        target.ask(lambda it: it.reset_consumer(program, consumer, to=to))
    else:
        with target.consumer(program, consumer) as stored:
            stored.reset(to_end=to == "end")
    screen.result({"outcome": "reset"}, f"Reset consumer {consumer!r} to the {to}.")


@_action("SERVER|STORE")
@program_argument
@_consumer_option
@_yes_option
def remove(
    target: Server | Stopped, program: str, consumer: str, yes: bool, screen: Screen
) -> None:
    """Forget a consumer that is not running."""
    _confirm(yes, f"Consumer {consumer!r} of {program!r} will lose its place. Remove it?")
    if isinstance(target, Server):
        target.ask(lambda it: it.remove_consumer(program, consumer))
    else:
        with target.consumer(program, consumer) as stored:
            stored.remove()
    screen.result({"outcome": "removed"}, f"Removed consumer {consumer!r}.")


@_action("SERVER")
@program_argument
@id_argument
@click.option(
    "--compact/--no-compact",
    default=True,
    help="To erase many ids, use --no-compact and then `wow compact` once.",
)
@_yes_option
def erase(server: Server, program: str, id: str, compact: bool, yes: bool, screen: Screen) -> Exit:
    """Remove an id and all that is stored for it, for good."""
    _confirm(yes, f"Erase {id!r} of {program!r}? This cannot be undone.")
    with screen.progress("Erasing"):
        existed = server.ask(lambda it: it.erase(program, id, compact=compact))
    return _tell(screen, program, id, "erased" if existed else "not found")


@_action("SERVER|STORE")
@click.option(
    "--prune-topics",
    is_flag=True,
    help="Prune a stopped store's topics too. A server follows its own options.",
)
def sweep(target: Server | Stopped, prune_topics: bool, screen: Screen) -> None:
    """Remove expired receipts, and what all consumers have read."""
    with screen.progress("Sweeping"):
        if isinstance(target, Stopped):
            target.maintain(Runtime.sweep, prune=prune_topics)
        elif prune_topics:
            raise click.UsageError("--prune-topics is for a store. A server follows its options.")
        else:
            target.ask(lambda it: it.sweep())
    screen.result({"outcome": "swept"}, "Swept.")


@_action("SERVER|STORE")
def compact(target: Server | Stopped, screen: Screen) -> None:
    """Rewrite the store without what was removed. Commits wait meanwhile."""
    with screen.progress("Compacting"):
        if isinstance(target, Stopped):
            target.maintain(Runtime.compact)
        else:
            target.ask(lambda it: it.compact())
    screen.result({"outcome": "compacted"}, "Compacted.")


@_action("SERVER")
def health(server: Server, screen: Screen) -> Exit:
    """Report its health. The exit code is 1 unless it is taking messages."""
    report = server.ask(lambda it: it.health())
    if screen.json:
        screen.result(report, "")
    else:
        screen.fields(
            {
                "status": "ok" if report.ok else "not taking messages",
                "store failure": report.store_failure,
                "saturation": f"{report.saturation:.0%}",
                "suspended": report.suspended,
            }
        )
        if report.consumers:
            screen.heading("Consumers")
            screen.table(list(map(consumer_row, report.consumers)))
    return Exit.OK if report.ok else Exit.PROBLEM_FOUND


def _tell(screen: Screen, program: str, id: str, outcome: str) -> Exit:
    screen.result({"outcome": outcome}, f"{program} {id!r}: {outcome}.")
    if outcome == "suspended again":
        return Exit.PROBLEM_FOUND
    return Exit.NOT_FOUND if outcome.startswith("not ") else Exit.OK


def _confirm(yes: bool, question: str) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure(Exit.REFUSED, "There is no terminal to confirm on. Pass --yes.")
    if not click.confirm(question, err=True):
        raise Failure(Exit.REFUSED, "Nothing was changed.")


COMMANDS: Final = (health, resume, discard, skip, reset, remove, erase, sweep, compact)
