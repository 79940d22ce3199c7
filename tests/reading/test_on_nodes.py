import pytest
import trio
from bank import account
from following import Handler, deposit

import wow


@pytest.mark.parametrize("action", ["remove", "reset"])
async def test_a_consumer_stops_if_it_was_changed_while_its_node_was_frozen(
    new_url, postgres, action
):
    url, handler = new_url(), Handler()
    with trio.fail_after(20):  # Only a test that has already failed waits this long.
        async with wow.open_runtime(url, partitions=4, lease=3600) as frozen:
            accounts = await frozen.deploy(account)
            mail = await accounts.consumers.subscribe("mail", handler)
            await deposit(accounts, a=[1])
            await accounts.consumers.wait_for("mail")

            leases = frozen._kernel.cluster.leases
            async with leases._calling:  # It can renew nothing meanwhile.
                schema = url.rpartition("=")[2]
                postgres.execute(
                    f"UPDATE {schema}.nodes SET expires = '2000-01-01'; "
                    f"DELETE FROM {schema}.members; DELETE FROM {schema}.leases"
                )
                async with wow.open_runtime(url, partitions=4) as other:
                    await getattr((await other.deploy(account)).consumers, action)("mail")
            while mail.error is None and len(handler.handled) == 1:
                await leases.next_round()
    assert handler.handled == [("a", 1)]
    assert "was reset or removed by another node" in str(mail.error)
