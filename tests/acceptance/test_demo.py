"""`make demo`, as a newcomer runs it."""

import contextlib
import re
import signal
import socket
import sqlite3
import sys
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest
from confluent_kafka import Consumer, TopicPartition

from tests.family import descendants, is_running
from tests.services.service import free_port
from tests.waiting import wait_until

MAKE_DEMO = ["make", "--old-file=.venv/installed", f"BIN={Path(sys.executable).parent}", "demo"]


@pytest.fixture
def env(tmp_path):
    return {
        "DEMO_DIR": tmp_path,
        "PORT": free_port(),
        "FAKE_REDIS_PORT": free_port(),
        "KAFKA_URL": f"embedded://127.0.0.1:{free_port()}",
        **dict.fromkeys(
            ["BROKER", "REDIS_URL", "DATABASE_URL", "DJANGO_SETTINGS_MODULE", "MAKEFLAGS"]
        ),
    }


def submit(browser, url, **fields):
    token = re.search(r'csrfmiddlewaretoken" value="(\w+)', browser.open(url).read().decode())[1]
    return browser.open(url, urlencode({"csrfmiddlewaretoken": token, **fields}).encode())


def billing_commits(env):
    """Through a consumer that never joins: the admin client can crash on a new coordinator."""
    address = env["KAFKA_URL"].partition("://")[2]
    onlooker = Consumer({"bootstrap.servers": address, "group.id": "shop.billing"})
    with contextlib.closing(onlooker):
        return onlooker.committed([TopicPartition("order", number) for number in range(4)], 30)


@pytest.mark.parametrize("broker", [None, pytest.param("database", marks=pytest.mark.slow)])
def test_the_demo_shows_a_slow_and_a_broken_order_and_leaves_nothing_running(
    env, spawn, tmp_path, broker
):
    env["BROKER"] = broker

    def sql(query):
        with contextlib.closing(sqlite3.connect(tmp_path / "shop.sqlite3", timeout=30)) as database:
            return database.execute(query).fetchall()

    def invoices(kind):
        where = f"order_id LIKE '{kind}-%'"
        return set(sql(f"SELECT status, document != '' FROM billing_invoice WHERE {where}"))

    (tmp_path / "shop.sqlite3").write_text("left by the last run")
    demo = spawn(MAKE_DEMO, env=env)
    mend = demo.wait_for_line("taxrate/add", 120).strip()
    console, username, password = (
        demo.wait_for_line(f"    {label} ").split()[1]
        for label in ("Console", "Username", "Password")
    )

    letters = "SELECT substr(aggregate_id, 1, 6), state FROM eventbus_deadletter"
    letters += ' ORDER BY "offset", step'
    held = [("broken", "failed"), ("broken", "held"), ("broken", "held")]
    demo.wait_until(lambda: sql(letters) == held, message="the broken order is not held")
    demo.wait_until(lambda: ("paid", True) in invoices("o"), message="no invoice is rendered")
    # A commit has metadata when events past it have finished.
    if broker == "database":
        demo.wait_until(lambda: sql("SELECT 1 FROM eventbus_logcommit WHERE metadata != ''"))
    else:
        demo.wait_until(lambda: any(each.metadata for each in billing_commits(env)))
    # That commit may be another partition's.
    demo.wait_until(lambda: invoices("slow") == {("paid", False)}, message="the slow one is unpaid")

    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    overview = submit(browser, browser.open(console).url, username=username, password=password)
    assert overview.url == console
    subscriber = f"{console}subscribers/billing/"
    demo.wait_until(lambda: b"<code>slow-" in browser.open(subscriber).read())
    submit(browser, mend, country="IS", percent="24")
    replay = demo.wait_for_line("replay --all").partition("bin/python ")[2].split()
    assert spawn([sys.executable, *replay], env=env).wait() == 0
    demo.wait_until(lambda: invoices("broken") == {("paid", True)} and not sql(letters))
    demo.wait_until(lambda: ("void", False) in invoices("o"), 120, "no unpaid order is cancelled")
    states = "SELECT DISTINCT to_state FROM eventbus_sagahistoryentry"
    wanted = {("paying",), ("shipping",), ("done",), ("cancelled",)}
    demo.wait_until(lambda: wanted <= set(sql(states)), 120, "a state of the checkout is missing")
    assert sql("SELECT 1 FROM eventbus_keptevent WHERE key LIKE 'stray-%'") == [(1,)]
    assert sql("SELECT 1 FROM search_entry WHERE order_id LIKE 'broken-%'") == [(1,)]

    started = descendants(demo.pid)
    assert len(started) > (6 if broker == "database" else 7)
    demo.signal(signal.SIGINT, group=True)
    demo.wait()
    assert "The demo has stopped." in demo.output
    wait_until(lambda: not any(map(is_running, started)), 10, "a process outlived the demo")


def test_a_taken_port_is_named_and_the_last_runs_data_is_left_alone(env, spawn, tmp_path):
    (tmp_path / "shop.sqlite3").touch()
    with socket.create_server(("127.0.0.1", port := env["PORT"])):
        demo = spawn(MAKE_DEMO, env=env)
        assert demo.wait() != 0
    assert f"Port {port}, for the admin, cannot be used" in demo.output
    assert f"make demo PORT={port + 1}" in demo.output
    assert (tmp_path / "shop.sqlite3").read_bytes() == b""
