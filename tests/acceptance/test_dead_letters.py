import pytest

from tests.acceptance.brokers import broker
from tests.acceptance.site import cloud_event, in_sequence, interleaved

__all__ = ["broker"]

BREAKS_ON_STEP_1 = """
    @handler("order", retry=RetryPolicy(attempts=3, delay=0.01), {options})
    def {name}(event: Stepped):
        if (event.order_id, event.step) == ("o-0", 1) and not is_open("mended"):
            note("failed", event)
            raise ValueError("no such product")
        note("done", event)
"""


@pytest.fixture(autouse=True)
def topic(site, broker):
    broker.create_topic(site.topic)


def install(site, options="", name="work", more=""):
    site.install(BREAKS_ON_STEP_1.format(options=options, name=name) + more)


def test_one_broken_order_stops_no_other_and_replays_in_order(site, broker):
    install(
        site,
        more="""
    @Subscriber("other").handler("order")
    def elsewhere(event: Stepped):
        note("other", event)
    """,
    )
    site.produce(interleaved(1000, 4))

    output = site.run("consume", "--until-idle")

    assert site.steps("done") == in_sequence(1000, 4) | {"o-0": [0]}
    assert broker.committed(site.group(), site.topic) == {0: 4000}
    assert "shop has 1 dead letter, and 2 events held behind." in output
    assert output.count("ValueError: no such product. ") == len(site.seen("failed")) == 3
    assert [(d["aggregate_id"], d["state"], d["error"]) for d in site.dead_letters()] == [
        ("o-0", "failed", "ValueError: no such product"),
        ("o-0", "held", ""),
        ("o-0", "held", ""),
    ]

    site.open("mended")
    site.produce([("o-0", 4)])
    assert site.run("eventbus", "dead-letters", "replay", "--key", "o-0") == (
        "1 dead letter will be replayed.\n"
    )
    site.run("consume", "--until-idle")

    assert site.steps("done")["o-0"] == site.steps("other")["o-0"] == [0, 1, 2, 3, 4]
    assert site.stored() == []


def test_a_running_consumer_replays_with_no_overtaking_by_live_events(site):
    install(site)
    site.produce(interleaved(1, 2000))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.stored()) == 1999)
    site.open("mended")

    replay = site.start("eventbus", "dead-letters", "replay", "--all")
    sent = 2000
    while replay.running or site.stored():
        site.produce(("o-0", step) for step in range(sent, sent + 20))
        sent += 20

    consumer.wait_until(lambda: len(site.seen("done")) >= sent)
    assert site.steps("done") == in_sequence(1, sent)


def test_a_hold_survives_kill_9_and_discard_releases_the_rest(site):
    install(site)
    site.produce(interleaved(1, 3))
    first = site.consume()
    first.wait_until(lambda: len(site.stored()) == 2)
    first.kill()
    site.produce([("o-0", 3)])
    second = site.consume()
    second.wait_until(lambda: (3, "held") in [row[1:] for row in site.stored()])

    failed = next(letter for letter in site.dead_letters() if letter["state"] == "failed")
    site.run("eventbus", "dead-letters", "discard", str(failed["id"]))

    second.wait_until(lambda: not site.stored())
    assert site.steps("done")["o-0"] in ([0, 2, 3], [0, 0, 2, 3])


def test_a_renamed_handler_gets_the_old_ones_dead_letters(site):
    bystander = """
    @handler("order")
    def bystander(event: Stepped):
        note("bystander", event)
    """
    install(site, more=bystander)
    site.produce(interleaved(1, 3))
    site.run("consume", "--until-idle")

    install(site, 'renamed_from="shop.handlers.work"', name="renamed", more=bystander)
    site.open("mended")
    site.run("eventbus", "dead-letters", "replay", "--subscriber", "shop")
    site.run("consume", "--until-idle")

    assert [(n.label, n.step) for n in site.notes() if n.label != "failed"] == [
        (label, step) for step in range(3) for label in ("done", "bystander")
    ]
    assert site.stored() == []


def test_skip_stores_the_dead_letter_and_goes_on(site):
    install(site, 'on_failure="skip"')
    site.produce(interleaved(1, 3))

    site.run("consume", "--until-idle")

    assert site.steps("done") == {"o-0": [0, 2]}
    assert site.stored() == [("o-0", 1, "failed")]


def test_stop_commits_what_is_done_and_exits_with_an_error(site, broker):
    install(site, 'on_failure="stop"')
    site.produce(interleaved(1, 3))

    output = site.run("consume", status=1)

    assert "shop.handlers.work has on_failure=\"stop\", and failed on 'o-0'" in output
    assert broker.committed(site.group(), site.topic) == {0: 1}
    assert site.stored() == []


def test_a_failed_batch_is_split_until_the_bad_event_is_alone(site):
    site.install("""
        @handler("order", batch=500, retry=RetryPolicy(attempts=2, delay=0.01))
        def work(events: list[Stepped]):
            if Stepped(order_id="o-7", step=2) in events:
                raise ValueError
            note("done", *events)
    """)
    site.produce(interleaved(100, 4))

    site.run("consume", "--until-idle")

    assert site.steps("done") == in_sequence(100, 4) | {"o-7": [0, 1]}
    assert site.stored() == [("o-7", 207, "failed"), ("o-7", 307, "held")]


def test_what_cannot_be_decoded_is_a_dead_letter_at_once(site):
    install(site)
    key, _, headers = cloud_event("typo", 0)
    unwanted = [(n, b"order.unheard-of" if n == "ce_type" else v) for n, v in headers]
    site.produce_raw(
        [
            (key, b'{"order_id": "typo", "step": "first"}', headers),
            (b"noise", b"\xff\x00", []),
            (b"unwanted", b"{}", unwanted),
            cloud_event("o-5", 0),
        ]
    )

    site.run("consume", "--until-idle")

    noise, typo = site.dead_letters()
    assert (noise["handler"], noise["attempts"], typo["attempts"]) == ("(decoding)", 1, 1)
    assert "step" in typo["error"]
    assert site.seen("done") == [("o-5", 0)]


@pytest.mark.parametrize("hanging", [False, True], ids=["failing", "hung"])
def test_a_stuck_lane_moves_to_the_database_and_drains_by_itself(site, broker, hanging):
    site.install(f"""
        shop = Subscriber("shop", max_pending=100, concurrency=1)

        @handler("order", timeout=0.1, retry=RetryPolicy(attempts=9999, delay=0.05, max_delay=0.05))
        def work(event: Stepped):
            if event.order_id == "o-0" and not is_open("mended"):
                wait_for("mended") if {hanging} else 1 / 0
            note("done", event)
    """)
    site.produce([*interleaved(1, 1000), ("late", 0)])
    consumer = site.consume()

    consumer.wait_until(lambda: site.seen("done") == [("late", 0)])
    assert {state for *_, state in site.stored()} == {"held"}
    site.open("mended")

    consumer.wait_until(lambda: broker.committed(site.group(), site.topic) == {0: 1001})
    consumer.wait_until(lambda: not site.stored())
    assert site.steps("done")["o-0"] == list(range(1000))


@pytest.mark.parametrize("orders", [5, 5000])
def test_an_outage_that_outlasts_the_retries_leaves_no_dead_letter(site, orders):
    site.install("""
        @handler("order", retry=RetryPolicy(attempts=3, delay=0.05, max_delay=0.1))
        def work(event: Stepped):
            if not is_open("up"):
                note("failed", event)
                raise ConnectionError("the dependency is down")
            note("done", event)
    """)
    site.produce(interleaved(orders, 2))
    consumer = site.consume("--until-idle")
    consumer.wait_for_line("backs off")
    failures = len(site.seen("failed"))
    # The probes' gaps double from 50 ms, so these take far longer than three attempts do.
    consumer.wait_until(lambda: len(site.seen("failed")) >= failures + 5)

    site.open("up")

    assert consumer.wait() == 0
    assert site.steps("done") == in_sequence(orders, 2)
    assert site.stored() == []
    assert "works again" in consumer.output


def test_an_event_that_kills_its_process_ends_as_a_dead_letter(site):
    """F8"""
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            if (event.order_id, event.step) == ("o-7", 1):
                os.kill(os.getpid(), signal.SIGKILL)
            note("done", event)

        @Subscriber("innocent").handler("order")
        async def other(event: Stepped):
            await asyncio.sleep(0.01)
            note("innocent", event)
        """,
        OPTIONS={"session.timeout.ms": 1500, "heartbeat.interval.ms": 100},
    )
    site.produce(interleaved(20, 3))

    deaths = 0
    while site.consume("--until-idle").wait() != 0:
        deaths += 1
        assert deaths < 10

    assert [(d["subscriber"], d["aggregate_id"], d["error"][:11]) for d in site.dead_letters()] == [
        ("shop", "o-7", "ProcessDied"),
        ("shop", "o-7", ""),
    ]
    assert set(site.seen("done")) == set(interleaved(20, 3)) - {("o-7", 1), ("o-7", 2)}
    assert set(site.seen("innocent")) == set(interleaved(20, 3))


@pytest.mark.slow
def test_a_slow_event_just_ahead_of_a_killer_is_not_blamed(site):
    """F54"""
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            time.sleep(3 if event.order_id == "healthy" else 0.2)
            if event.order_id == "killer":
                os.kill(os.getpid(), signal.SIGKILL)
            note("done", event)
        """,
        OPTIONS={"session.timeout.ms": 1500, "heartbeat.interval.ms": 100},
    )
    site.produce([("healthy", 0), ("killer", 0)])

    deaths = 0
    while site.consume("--until-idle").wait() != 0:
        deaths += 1
        assert deaths < 10

    assert site.stored() == [("killer", 1, "failed")]
    assert ("healthy", 0) in site.seen("done")
