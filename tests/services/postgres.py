"""PostgreSQL."""

import os
import pwd
import signal
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from psycopg import sql

from tests.services.service import Service, find_program
from tests.spawning import Process

SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "max_connections": 500,
    "unix_socket_directories": "",
    # Shared memory in the data folder is deleted with it, even after a crash.
    "dynamic_shared_memory_type": "mmap",
}


def program(name):
    """Debian keeps the server's programs off the PATH, in a folder for each version."""
    versions = Path("/usr/lib/postgresql").glob("[0-9]*/bin")
    newest_first = sorted(versions, key=lambda path: float(path.parent.name), reverse=True)
    return find_program(name, "postgresql", also_in=newest_first)


class Postgres(Service):
    name = "postgres"
    url_template = "postgres://postgres@{}/postgres"
    ready_line = "ready to accept connections"
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, *, port=None, settings=None):
        super().__init__(port=port)
        self.settings = {**SETTINGS, **(settings or {})}

    def spawn(self, command, log):
        account = {}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        return Process(command, self.folder / log, cwd=self.folder, env={"LC_ALL": "C"}, **account)

    def prepare(self):
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        self.run([program("initdb"), *options, self.folder / "data"])

    def command(self):
        settings = {**self.settings, "listen_addresses": self.host, "port": self.port}
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [program("postgres"), "-D", self.folder / "data", *options]

    def kill(self):
        """PostgreSQL's own crash stop. SIGKILL would leave its backends serving."""
        self._end(signal.SIGQUIT)

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def database_url(self, name):
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    def create_database(self, copy_of="template1"):
        """Returns the URL of a new database: an empty one, or a copy of the one at a URL."""
        name = f"eventbus_{uuid.uuid4().hex[:12]}"
        names = map(sql.Identifier, (name, urlsplit(copy_of).path.lstrip("/")))
        with self.connect() as connection:
            connection.execute(sql.SQL("CREATE DATABASE {} TEMPLATE {}").format(*names))
        return self.database_url(name)

    def drop_database(self, url):
        name = sql.Identifier(urlsplit(url).path.lstrip("/"))
        with self.connect() as connection:
            connection.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(name))
