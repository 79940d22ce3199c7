import logging
import uuid

import pytest
import trio
from bank import Deposit, Divide, Withdraw, account, define, slow_account, start
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import wow


def init(card: str, ctx: wow.Context):
    return card


def update(state: str, message: str, ctx: wow.Context):
    return message


def react(state: str, report: int, ctx: wow.Context):
    return "paid" if report else int(state)


PAYMENT = wow.Entity(
    "payment",
    init=init,
    update=update,
    work=lambda state: {} if state == "paid" else {"charge": wow.Run(state)},
    react=react,
    topics={"state": lambda state: state},
)


@pytest.fixture(scope="session")
def collectors():
    exporter, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([reader]))
    return exporter, reader


@pytest.fixture
def spans(collectors):
    collectors[0].clear()
    return collectors[0].get_finished_spans


async def approve(operation, key):
    await trio.sleep(5)
    return 1


async def test_health_counts_suspended_ids_and_lag_without_reading(tap, autojump_clock):
    async def decline(operation, key):
        return 0

    async with tap.open_runtime() as runtime:
        payments = await runtime.deploy(PAYMENT, operations={str: decline})
        async with payments.consume("audit", topic="state"):
            pass
        await payments.create("p-1", "card")
        await trio.sleep(3)
        tap.errors |= dict.fromkeys(["get", "scan", "count_log"], AssertionError("it did I/O"))
        health = runtime.health()
        tap.errors.clear()
        assert (health.ok, health.store_failure, health.suspended) == (True, None, 1)
        assert [(it.name, it.lag) for it in health.consumers] == [("audit", 1)]
        await payments.discard("p-1")
        await trio.sleep(3)
        assert runtime.health().suspended == 0


async def test_health_shows_saturation_and_a_failed_store(tap, autojump_clock):
    async with tap.open_runtime(max_in_flight=4) as runtime, trio.open_nursery() as nursery:
        accounts = await runtime.deploy(slow_account)
        await start(nursery, accounts.send, "a", Deposit(1, pause=5))
        await trio.sleep(1)
        assert runtime.health().saturation == 0.25
        tap.errors["commit"] = wow.StoreError("the disk is full.")
        await trio.sleep(5)
        assert (runtime.health().ok, runtime.health().store_failure) == (False, "the disk is full.")


async def test_logs_and_spans_hold_no_payloads(location, autojump_clock, caplog, spans):
    failures = [ValueError("secret")]

    async def fail_then_decline(operation, key):
        if failures:
            raise failures.pop()
        return 0

    caplog.set_level(logging.DEBUG, "wow")
    async with wow.open_runtime(location, otel=True) as runtime:
        payments = await runtime.deploy(PAYMENT, operations={str: fail_then_decline})
        await payments.create("p-1", "secret")
        await trio.sleep(10)
    assert "failed with ValueError" in caplog.text
    assert "is suspended" in caplog.text
    assert len(spans()) == 3
    assert "secret" not in caplog.text + "".join(span.to_json() for span in spans())


async def test_one_trace_follows_a_command_through_a_restart_an_operation_and_a_saga(
    location, autojump_clock, spans
):
    def credit(record):
        return [wow.Command(account, "shop", Deposit(5))] if record.event == "paid" else []

    async def notify(record):
        pass

    async with wow.open_runtime(location, otel=True) as runtime:
        payments = await runtime.deploy(PAYMENT, operations={str: approve})
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            await payments.create("p-1", "card")
    async with wow.open_runtime(location, otel=True) as runtime:
        payments = await runtime.deploy(PAYMENT, operations={str: approve})
        await (await runtime.deploy(account)).consumers.subscribe("notify", notify)
        await payments.consumers.saga("credit", credit, topic="state")
        await trio.sleep(10)
    names = {span.context.span_id: span.name for span in spans()}
    assert {(span.name, span.parent and names[span.parent.span_id]) for span in spans()} == {
        ("checkout", None),
        ("payment str", "checkout"),
        ("payment run str", "payment str"),
        ("account Deposit", "payment str"),
        ("account notify", "account Deposit"),
    }


async def test_spans_and_metrics_tell_outcomes_apart(location, autojump_clock, spans, collectors):
    async with wow.open_runtime(location, otel=True) as runtime:
        tills = await runtime.deploy(define(f"till-{uuid.uuid4()}"))
        for _ in range(2):
            await tills.send("a", Deposit(1), request_id="r")
        for command in Withdraw(5), Divide(0):
            with pytest.raises(wow.WowError):
                await tills.send("a", command)
        [resource] = collectors[1].get_metrics_data().resource_metrics
    outcomes = {"applied": True, "duplicate": True, "Rejected": True, "DefectError": False}
    assert {it.attributes["wow.outcome"]: it.status.is_ok for it in spans()} == outcomes
    points = {it.name: it.data.data_points for it in resource.scope_metrics[0].metrics}
    assert points["wow.activations"][0].value == 1
    assert {
        it.attributes["wow.outcome"]: it.count
        for it in points["wow.message.duration"]
        if it.attributes["wow.program"] == tills.name
    } == dict.fromkeys(outcomes, 1)


async def test_nothing_is_traced_unless_asked(deployed, autojump_clock, spans):
    async with deployed() as accounts:
        await accounts.send("a", Deposit(1))
        assert (await accounts.history("a"))[0].traceparent is None
    assert not spans()
