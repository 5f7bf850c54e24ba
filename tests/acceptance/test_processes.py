"""`consume --processes` and `consume --reload`."""

import os
import signal

import pytest

from tests.acceptance.scraping import ANY_PORT, Scraper
from tests.acceptance.site import in_sequence, interleaved
from tests.family import children, is_running
from tests.waiting import wait_until

WORK = """
    @handler("order", on_failure="stop")
    def work(event: Stepped):
        if event.order_id == "broken":
            raise GiveUp("no")
        if event.order_id == "slow":
            note("began", event)
            wait_for("slow")
        note("done", event)
"""


@pytest.fixture
def site(site, kafka):
    kafka.create_topic(site.topic, partitions=2)
    site.install(WORK, DRAIN_TIMEOUT=120)
    return site


def busy_with_a_slow_order(site):
    parent = site.consume("--processes", "2")
    site.produce([("slow", 0)])
    parent.wait_until(lambda: site.seen("began") and len(children(parent.pid)) == 2)
    return parent, children(parent.pid)


def test_members_share_the_work_and_a_dead_one_is_replaced_with_its_counts_kept(site):
    parent = site.consume("--processes", "2", *ANY_PORT)
    scraper = Scraper(parent)
    parent.wait_until(lambda: scraper.get("/ready")[0] == 200)
    scraper.wait_for(parent, partitions_owned=2, processes_up=2)
    site.produce(interleaved(20, 2))
    scraper.wait_for(parent, deliveries_succeeded_total=40, end_offset=40, lag_records=0)
    assert site.steps("done") == in_sequence(20, 2)
    first, second = members = children(parent.pid)
    assert {note.pid for note in site.notes()} == set(members)
    assert parent.output.count("shop.handlers.work") == 1

    os.kill(first, signal.SIGKILL)
    parent.wait_for_line(f"(pid {first}) was ended by signal 9 (Killed). It starts again in 0.5 s.")
    assert scraper.get("/live")[0] == 200
    scraper.wait_for(
        parent, processes_up=2, process_restarts_total=1, deliveries_succeeded_total=40
    )
    (third,) = set(children(parent.pid)) - {second}
    os.kill(third, signal.SIGKILL)
    parent.wait_for_line("It starts again in 1 s.")
    assert scraper.get("/ready")[0] == 503


@pytest.mark.parametrize("group", [False, True], ids=["kill", "ctrl-c"])
def test_one_signal_lets_every_member_finish_and_commit(site, kafka, group):
    parent, members = busy_with_a_slow_order(site)
    parent.signal(signal.SIGINT if group else signal.SIGTERM, group=group)
    parent.wait_for_line("Finishing what is running.")
    site.open("slow")
    assert parent.wait() == 0
    assert site.seen("done") == [("slow", 0)]
    assert sum(kafka.committed(site.group(), site.topic).values()) == 1
    assert not any(map(is_running, members))


def test_a_second_signal_ends_them_all_at_once(site):
    parent, members = busy_with_a_slow_order(site)
    parent.signal(signal.SIGTERM)
    parent.wait_for_line("Finishing what is running.")
    parent.signal(signal.SIGTERM)
    assert parent.wait() == 128 + signal.SIGTERM
    wait_until(lambda: not any(map(is_running, members)), 30, "a member is still running")


def test_members_of_a_killed_parent_finish_their_work_and_exit(site, kafka):
    parent, members = busy_with_a_slow_order(site)
    parent.signal(signal.SIGKILL)
    wait_until(lambda: parent.output.count("has lost its parent") == 2)
    site.open("slow")
    wait_until(lambda: not any(map(is_running, members)), 60, "a member is an orphan")
    assert sum(kafka.committed(site.group(), site.topic).values()) == 1


def test_until_idle_waits_for_every_member_and_a_stopping_handler_fails_the_whole(site, kafka):
    site.produce(interleaved(20, 5))
    site.run("consume", "--processes", "2", "--until-idle")
    assert site.steps("done") == in_sequence(20, 5)
    assert sum(kafka.committed(site.group(), site.topic).values()) == 100

    site.produce([("broken", 0)])
    output = site.run("consume", "--processes", "2", status=1)
    assert "has on_failure=\"stop\", and failed on 'broken'" in output
    assert "starts again" not in output


def test_reload_runs_new_code_and_survives_a_syntax_error_in_a_new_file(site, kafka):
    parent = site.consume("--reload")
    site.produce([("o-1", 0)])
    parent.wait_until(lambda: site.seen("done"))

    (site.folder / "labels.py").write_text("LABEL = = 'new'")
    handlers = site.folder / "shop" / "handlers.py"
    handlers.write_text(handlers.read_text().replace('"done"', "LABEL") + "from labels import *")
    parent.wait_for_line("It starts again when the code changes.")
    assert "SyntaxError" in parent.output

    site.produce([("o-1", 1)])
    (site.folder / "labels.py").write_text("LABEL = 'new'")
    parent.wait_until(lambda: site.seen("new"))
    assert (site.seen("done"), site.seen("new")) == ([("o-1", 0)], [("o-1", 1)])
    assert parent.stop() == 0
