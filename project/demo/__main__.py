"""Runs the Procfile, traffic, and a stand-in for each service that has no URL set."""

import fcntl
import os
import secrets
import signal
import socket
import sys
from pathlib import Path

import django
from django.core.management import CommandError, call_command
from django.db import DatabaseError, connections
from honcho.environ import parse_procfile  # type: ignore[import-untyped]

from eventbus.brokers.embedded import address_of
from eventbus.conf import get_connection
from eventbus.declare.errors import ConfigurationError
from project.demo.processes import Processes
from project.settings import BROKER, DEMO_DIR, FAKE_REDIS_PORT

USERNAME = "demo"
WELCOME = """
  The shop is open.

    Console   {admin}eventbus/console/
    Username  {username}
    Password  {password}

  Two orders are about to go wrong in billing, while all the others carry on:
    slow-...    takes 100 s in Celery, and its partition's commit waits for it.
    broken-...  becomes a dead letter, and its later events are held behind it.
  To mend the broken one, save the missing tax rate, then replay the dead letter:
    {admin}billing/taxrate/add/?country=IS&percent=24
    {variables}.venv/bin/python manage.py eventbus dead-letters replay --all

  Ctrl-C stops everything.
"""


def main() -> None:
    if BROKER not in ("kafka", "database"):
        sys.exit(f"BROKER={BROKER} is unknown. Give BROKER=kafka or BROKER=database.")
    os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
    os.environ.setdefault("SECRET_KEY", secrets.token_urlsafe(50))
    django.setup()
    web_port = free_port(os.environ.get("PORT") or "8000", "the admin", "PORT={}")
    stand_ins = choose_stand_ins()
    claim_folder()
    password = prepare_database()
    if "broker" not in stand_ins:
        call_command("eventbus", "topics", "apply")

    processes = Processes()
    try:
        for name, (command, _) in stand_ins.items():
            processes.start(name, command)
        for _, port in stand_ins.values():
            processes.wait_for_port(port)
        for name, command in parse_procfile(Path("Procfile").read_text()).processes.items():
            processes.start(name, command)
        processes.wait_for_port(web_port)
        processes.start("traffic", "python manage.py traffic")
        admin = f"http://127.0.0.1:{web_port}/admin/"
        variables = "BROKER=database " if BROKER == "database" else ""
        processes.say(
            WELCOME.format(admin=admin, username=USERNAME, password=password, variables=variables)
        )
        processes.watch()
    finally:
        processes.stop(gently=["traffic", "consumer"])


def choose_stand_ins() -> dict[str, tuple[str, int]]:
    """The command and the port of each."""
    chosen = {}
    if (connection := get_connection()).scheme == "embedded":
        wanted = str(address_of(connection).port)
        port = free_port(wanted, "the embedded broker", "KAFKA_URL=embedded://127.0.0.1:{}")
        chosen["broker"] = "python manage.py eventbus broker", port
    if not os.environ.get("REDIS_URL"):
        port = free_port(FAKE_REDIS_PORT, "the stand-in for Redis", "FAKE_REDIS_PORT={}")
        chosen["redis"] = "python -m project.demo.fake_redis", port
    return chosen


def free_port(text: str, purpose: str, variable: str) -> int:
    if not (text.isdecimal() and 0 < (port := int(text)) < 65536):
        sys.exit(f"{variable.format(text)} is not a port. Give a number from 1 to 65535.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        sys.exit(
            f"Port {port}, for {purpose}, cannot be used: {os.strerror(error.errno or 0)}. Stop "
            f"what has it, or choose another: make demo {variable.format(port + 1)}"
        )
    return port


def claim_folder() -> None:
    """Starts afresh, because the embedded broker remembers nothing of the last run."""
    DEMO_DIR.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(DEMO_DIR, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another demo is using {DEMO_DIR}. Stop it, or set DEMO_DIR to another folder.")
    for file in DEMO_DIR.glob("shop.sqlite3*"):
        file.unlink()


def prepare_database() -> str:
    """Returns the new password."""
    from django.contrib.auth.models import User

    print("Preparing the database.", flush=True)
    call_command("migrate", verbosity=0)
    call_command("loaddata", "tax_rates", verbosity=0)
    user, _ = User.objects.get_or_create(username=USERNAME, is_staff=True, is_superuser=True)
    user.set_password(password := secrets.token_hex(8))
    user.save()
    connections.close_all()
    return password


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        print("\nThe demo has stopped.")
    except (CommandError, DatabaseError, ConfigurationError) as error:
        sys.exit(f"The demo cannot start. {error}")
