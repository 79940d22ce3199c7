"""Tables, roles, passwords and damage."""

import traceback
from contextlib import closing

import pytest
from bank import Deposit, account
from throwaway_postgres import PASSWORD

import wow
from wow._stores.locations import store_opener
from wow._stores.postgres import create_tables, parse_url
from wow_testing.store_contract import event


def schema_of(url):
    return url.rpartition("=")[2]


async def deposit(url, **options):
    async with wow.open_runtime(url, **options) as runtime:
        accounts = await runtime.deploy(account)
        version = (await accounts.send("a", Deposit(1))).version
        await runtime.sweep()
        await runtime.compact()
        return version


async def test_existing_tables_need_only_a_role_that_reads_and_writes_rows(postgres, new_url):
    url = new_url()
    schema = schema_of(url)
    with pytest.raises(wow.StoreError, match=r"none of wow's tables.*wow create-tables"):
        await deposit(url, tables="existing")
    create_tables(url)
    postgres.execute(
        f"CREATE ROLE {schema} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {schema}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"
    )
    assert await deposit(postgres.url(schema, user=schema), tables="existing") == 1
    assert postgres.execute("SELECT * FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.mark.parametrize("tables", ["create", "existing"])
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("DROP TABLE {}.leases", "lacks the table leases"),
        ("UPDATE {}.wow_format SET format = 2", "Upgrade wow"),
        ("DROP TABLE {}.wow_format", "not wow's"),
    ],
)
async def test_tables_that_cannot_be_used_are_refused(postgres, new_url, tables, damage, problem):
    url = new_url()
    create_tables(url)
    postgres.execute(damage.format(schema_of(url)))
    with pytest.raises(wow.StoreError, match=problem):
        await deposit(url, tables=tables)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("/postgres?", "/missing?"),
        lambda url: url.replace(PASSWORD, f"x@{PASSWORD}"),
        lambda url: url.replace(PASSWORD, f"x/{PASSWORD}"),
        lambda url: url.replace(PASSWORD, f"%zz{PASSWORD}"),
        lambda url: url.replace("127.0.0.1", "[::1"),
        lambda url: url.replace("postgresql:", "postgresql+psycopg:"),
        lambda url: f"{url}&password={PASSWORD}&nonsense=1",
        lambda url: f"{url}&schema=Not-Plain",
        lambda url: f"{url}&patience=0",
        lambda url: f"host=127.0.0.1 password={PASSWORD}",
        str.encode,
    ],
)
async def test_no_error_shows_the_password(new_url, spoil, caplog):
    assert PASSWORD not in repr(store_opener(new_url()))
    with pytest.raises((wow.StoreError, ValueError, TypeError)) as error:
        await deposit(spoil(new_url()))
    assert PASSWORD not in "".join(traceback.format_exception(error.value)) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://127.0.0.1?user=shop&password=x@{PASSWORD}",
        f"postgresql://shop:{PASSWORD}/shop",
    ],
)
def test_a_url_whose_password_would_be_taken_for_its_host_or_port_is_refused(url):
    with pytest.raises(ValueError, match="URL") as error:
        parse_url(url)
    assert PASSWORD not in "".join(traceback.format_exception(error.value))


def test_a_read_only_store_creates_and_writes_nothing(new_url):
    url = new_url()
    with pytest.raises(wow.StoreError, match="none of wow's tables"):
        store_opener(url, read_only=True)()
    create_tables(url)
    with closing(store_opener(url, read_only=True)()) as store:
        assert store.last_position() == 0
        with pytest.raises(wow.StoreError, match="read-only"):
            store.commit([event("a", 1)], 0)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE {}.records SET body = '[9]' WHERE version = 2",
        "DELETE FROM {}.records WHERE version = 2",
        "DELETE FROM {}.records WHERE version = 1",
        "UPDATE {}.receipts SET body = '[9]'",
        "UPDATE {}.rows SET value = '9'",
    ],
)
def test_damage_is_reported(postgres, new_url, damage):
    url = new_url()
    with closing(store_opener(url)()) as store:
        last = event("a", 3, b"r")
        last.rows = [("s", b"k", b"1")]
        store.commit([event("a", 1), event("a", 2), last], 0)
        postgres.execute(damage.format(schema_of(url)))
        with pytest.raises(wow.CorruptStoreError):
            store.verify()
