"""A database of each kind for the database broker, under an alias of its own."""

import contextlib
import json
import os

import dj_database_url
from django.db import connections
from django.db.migrations.loader import MigrationLoader

KINDS = ("postgres", "sqlite", "mariadb", "mysql")
_VARIABLE = "EVENTBUS_TEST_LOG_{}"


@contextlib.contextmanager
def database_alias(alias, url):
    """Adds the database at `url` to DATABASES.

    SQLite has the options of a new Django project, but for the wait on the disk.
    """
    settings = dj_database_url.parse(url)
    if url.startswith("sqlite"):
        settings["OPTIONS"] = {"init_command": "PRAGMA synchronous=OFF"}
    os.environ[_VARIABLE.format(alias)] = json.dumps(settings)
    add_alias(alias)
    try:
        yield alias
    finally:
        connections[alias].close()
        del connections[alias], connections.settings[alias], os.environ[_VARIABLE.format(alias)]


@contextlib.contextmanager
def log_database(alias, url):
    """Gives the database at `url` the log's tables, and no others. Yields the broker's URL."""
    loader, name = MigrationLoader(None), ("eventbus", "0003_log")
    with database_alias(alias, url):
        with connections[alias].schema_editor() as editor:
            loader.get_migration(*name).apply(loader.project_state(name, at_end=False), editor)
        yield f"database://{alias}"


def add_alias(alias):
    """In the test's process, or in one that it has spawned."""
    settings = json.loads(os.environ[_VARIABLE.format(alias)])
    connections.settings[alias] = connections.configure_settings({"default": settings})["default"]
