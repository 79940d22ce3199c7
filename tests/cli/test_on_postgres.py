import pytest
from fixtures import market
from throwaway_postgres import PASSWORD

import wow
from wow._transfer.importing import import_store
from wow._transfer.whole import new_store


def test_only_create_tables_creates_them(cli, new_url):
    url = new_url()
    for command in "programs", "sweep", "verify", "programs":
        assert cli(command, url).code == 5
    assert cli("create-tables", url).code == cli("create-tables", url).code == 0

    async def deploy():
        async with wow.open_runtime(url, tables="existing") as runtime:
            await runtime.deploy(market.TILL)

    market.run(deploy)
    assert [it["program"] for it in cli("programs", url, "--json").json] == ["till"]


def test_no_failure_shows_the_password(cli, postgres, new_url):
    url = new_url()
    cli("create-tables", url)
    for arguments in [
        ("programs", new_url()),
        ("programs", postgres.url(user="nobody")),
        ("programs", new_url(no_such_option=1)),
        ("backup", url, "copy"),
        ("export", url, url),
        ("import", "new.db", url),
        ("check", url, url),
        ("show", url, url, url),
        ("discard", url, "till", "t-1"),
    ]:
        ran = cli(*arguments)
        assert ran.code
        assert PASSWORD not in ran.out + ran.err


def test_create_tables_refuses_a_file(cli, tmp_path):
    assert cli("create-tables", "shop.db").code == 2
    assert not list(tmp_path.iterdir())


def test_an_import_whose_connection_is_lost_leaves_nothing(cli, file_store, postgres, new_url):
    url = new_url(application_name="importer")
    cli("export", file_store, "all.jsonl")

    def lose_the_connection(counts):
        postgres.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE application_name = 'importer' AND state = 'idle in transaction'"
        )

    with pytest.raises(wow.StoreError), new_store(url) as store, open("all.jsonl", "rb") as file:
        import_store(store, file, lose_the_connection)
    assert not cli("programs", url).out
    assert cli("import", url, "all.jsonl").code == 0
