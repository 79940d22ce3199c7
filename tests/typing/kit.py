"""What a checker makes of the test kit. Each ignore marks an error that it must find."""

from typing import assert_type

import wow
from wow_testing import Rehearsal, given


def cases(counter: wow.Aggregate[float, str, bytes], order: wow.Entity[float, bytes, str]) -> None:
    outcome = given(counter, b"event").when("command").then(b"event")
    assert_type(outcome.state, float)
    given(counter, "command")  # type: ignore[misc]
    given(counter).when(b"event")  # type: ignore[arg-type]
    outcome.then("command")  # type: ignore[arg-type]
    outcome.then_state("command")  # type: ignore[arg-type]

    rehearsal = Rehearsal(counter, order)
    assert_type(rehearsal.subject(counter, "id").events, list[bytes])
    assert_type(rehearsal.create(order, "id", b"flags").state, float)
    rehearsal.subject(order, "id").send(b"flags")  # type: ignore[arg-type]
