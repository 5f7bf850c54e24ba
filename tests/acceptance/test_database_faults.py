import pytest

from tests.acceptance.site import Site, cloud_event, in_sequence, interleaved

CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"


@pytest.fixture
def own_site(tmp_path, kafka, private_postgres, spawn):
    """Its database server may be killed."""
    site = Site(tmp_path / "site", spawn, kafka.url, private_postgres.create_database())
    kafka.create_topic(site.topic)
    return site


def test_a_dead_letter_keeps_awkward_bytes_whole(site, kafka):
    """F18"""
    kafka.create_topic(site.topic, config={"max.message.bytes": 5_000_000})
    site.install("""
        @handler("order")
        def work(event: Stepped):
            raise GiveUp("\\0 \\ud800 " + "x" * 1_000_000)
    """)
    _, value, headers = cloud_event("o-1", 0)
    keys = [b"nul\0", b"\xed\xa0\x80", b"k" * 1_000_000]
    site.produce_raw((key, value, [*headers, ("odd", b"\xff\0")]) for key in keys * 2)

    site.run("consume", "--until-idle")

    rows = site.sql('SELECT key, value, state, error FROM eventbus_deadletter ORDER BY "offset"')
    assert [row[:3] for row in rows] == [
        (key, value, state) for state in ("failed", "held") for key in keys
    ]
    assert rows[0][3].startswith("GiveUp: \\x00 \\ud800 xxx")
    assert len(rows[0][3]) < 2100


def test_the_commit_waits_until_the_dead_letter_is_stored(own_site, private_postgres, kafka):
    """F19"""
    site = own_site
    site.install("""
        @handler("order")
        def work(event: Stepped):
            if event.order_id == "broken":
                raise GiveUp("never")
            note("done", event)
    """)
    site.produce([("o-1", 0)])
    consumer = site.consume()
    consumer.wait_until(lambda: site.seen("done"))
    private_postgres.kill()

    site.produce([("broken", 0), ("o-1", 1)])
    consumer.wait_for_line("shop cannot store dead letters")
    consumer.wait_until(
        lambda: [(c.offset, bool(c.metadata)) for c in kafka.commits(site.group())] == [(1, True)]
    )
    private_postgres.start()

    consumer.wait_until(lambda: kafka.committed(site.group(), site.topic) == {0: 3})
    assert site.stored() == [("broken", 1, "failed")]


@pytest.mark.parametrize("max_age", [0, None])
def test_handlers_outlive_a_restart_of_the_database(own_site, private_postgres, max_age):
    """F21"""
    site = own_site
    site.install(
        """
        shop = Subscriber("shop", concurrency=4, retry=RetryPolicy(attempts=4, delay=0.2))

        @handler("order")
        def work(event: Stepped):
            connection.cursor().execute("SELECT pg_sleep(0.002)")

        @handler("order")
        async def later(event: Stepped):
            from eventbus.models import InboxEntry
            await InboxEntry.objects.aexists()
            note("done", event)
        """,
        settings=f"DEBUG = True; DATABASES['default']['CONN_MAX_AGE'] = {max_age}",
    )
    site.produce(interleaved(50, 40))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.seen("done")) > 200)

    private_postgres.kill()
    consumer.wait_for_line("OperationalError")
    private_postgres.start()

    consumer.wait_until(lambda: len(site.seen("done")) == 2000)
    assert site.steps("done") == in_sequence(50, 40)
    assert site.stored() == []
    # Four threads, four more for the ORM in coroutines, and the process's own few.
    consumer.wait_until(lambda: site.sql(CONNECTIONS)[0][0] <= (7 if max_age == 0 else 15))
