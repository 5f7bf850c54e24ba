import socket

from tests.acceptance.site import Site, in_sequence, interleaved


def test_it_waits_for_a_broker_that_is_down_at_first(tmp_path, spawn):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    database = f"sqlite:///{tmp_path / 'db.sqlite3'}"
    site = Site(tmp_path / "site", spawn, f"embedded://{address}", database)
    site.install("""
        @handler("order")
        def work(event: Stepped):
            note("done", event)

        @Subscriber("other").handler("order")
        def more(event: Stepped): ...
    """)
    consumer = site.consume()
    consumer.wait_for_line('Is "manage.py eventbus broker" running?')

    broker = site.start("eventbus", "broker")
    broker.wait_for_line(address)
    site.produce([("o-1", 0)])

    consumer.wait_until(lambda: site.seen("done") == [("o-1", 0)])
    assert consumer.output.count("eventbus broker") == 1
    assert "Traceback" not in consumer.output


def test_only_the_named_subscriber_runs_and_at_the_concurrency_given(site, kafka):
    kafka.create_topic(site.topic)
    site.install("""
        import threading
        three = threading.Barrier(3, timeout=60)

        @Subscriber("named", concurrency=1).handler("order", on_failure="stop")
        def work(event: Stepped):
            three.wait()
            note("named", event)

        @handler("order")
        def unnamed(event: Stepped):
            note("unnamed", event)
    """)
    site.produce(interleaved(3, 1))

    site.run("consume", "named", "--concurrency", "3", "--until-idle")

    assert (site.steps("named"), site.steps("unnamed")) == (in_sequence(3, 1), {})


def test_deduplicated_handlers_do_not_starve_each_other_on_sqlite(site, kafka, tmp_path):
    site.database_url = f"sqlite:///{tmp_path / 'db.sqlite3'}"
    kafka.create_topic(site.topic)
    site.install(
        """
        @handler("order", dedupe=True, retry=RetryPolicy(attempts=1, detect_outages=False))
        def work(event: Stepped):
            time.sleep(0.03)
            note("done", event)
        """,
        settings="DATABASES['default']['OPTIONS'] = {'timeout': 0.5}",
    )
    site.produce(interleaved(16, 3))

    site.run("consume", "--until-idle", "--no-relay", "--no-scheduler")

    assert site.steps("done") == in_sequence(16, 3)
