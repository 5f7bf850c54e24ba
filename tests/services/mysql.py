"""MariaDB and MySQL."""

import os
import uuid
from urllib.parse import urlsplit

from tests.services.conda import conda_program
from tests.services.service import Service, Unavailable, find_program


class _Server(Service):
    url_template = "mysql://root@{}/mysql"
    ready_line = "d: ready for connections"

    def __init__(self, *, port=None, settings=None):
        super().__init__(port=port)
        self.settings = settings or {}

    def options(self):
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        return ["--no-defaults", f"--datadir={self.folder / 'data'}", *as_root]

    def command(self):
        settings = {
            "bind-address": self.host,
            "port": self.port,
            "socket": self.folder / "socket",
            "character-set-server": "utf8mb4",
            "innodb-flush-log-at-trx-commit": 2,
            "max-connections": 500,
            **self.settings,
        }
        named = [f"--{name}={value}" for name, value in settings.items()]
        return [self.program(), *self.options(), "--skip-log-bin", *named]

    def connect(self):
        """In autocommit mode, and with double quotes around names, as PostgreSQL has them."""
        try:
            import MySQLdb
        except ImportError:
            raise Unavailable("mysqlclient is not installed (`make test-all` does)") from None
        return MySQLdb.connect(
            host=self.host,
            port=self.port,
            user="root",
            database=urlsplit(self.url).path.lstrip("/"),
            autocommit=True,
            sql_mode="ANSI_QUOTES",
        )

    def warm_up(self):
        self.connect().close()

    def database_url(self, name):
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    def create_database(self):
        """Returns the URL of a new, empty database."""
        name = f"eventbus_{uuid.uuid4().hex[:12]}"
        with self.connect() as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")
        return self.database_url(name)

    def drop_database(self, url):
        name = urlsplit(url).path.lstrip("/")
        with self.connect() as connection:
            cursor = connection.cursor()
            cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
            for (session,) in cursor.fetchall():
                try:
                    cursor.execute(f"KILL {session:d}")
                except connection.OperationalError:
                    continue  # It has ended by itself.
            cursor.execute(f"DROP DATABASE IF EXISTS {name}")


class MariaDB(_Server):
    name = "mariadb"

    def program(self):
        return find_program("mariadbd", "mariadb-server")

    def prepare(self):
        installer = find_program("mariadb-install-db", "mariadb-server")
        self.run([installer, *self.options(), "--auth-root-authentication-method=normal"])


class MySQL(_Server):
    name = "mysql"

    def program(self):
        return conda_program("mysql-server", "mysqld")

    def prepare(self):
        self.run([self.program(), *self.options(), "--initialize-insecure"])

    def command(self):
        return [*super().command(), "--mysqlx=OFF"]
