"""PgBouncer, in front of a PostgreSQL of the tests."""

import os
import pwd

from tests.services.service import Service, find_program
from tests.spawning import Process

CONFIG = """\
[databases]
* = host={server.host} port={server.port}

[pgbouncer]
listen_addr = {bouncer.host}
listen_port = {bouncer.port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = {bouncer.mode}
default_pool_size = {bouncer.size}
"""


class PgBouncer(Service):
    """It keeps at most `size` connections to each of the server's databases."""

    name = "pgbouncer"
    url_template = "postgres://postgres@{}/postgres"
    ready_line = "process up"

    def __init__(self, server, *, mode="transaction", size=3):
        super().__init__()
        self.server, self.mode, self.size = server, mode, size

    def through(self, url):
        """The URL of one of the server's databases, by way of PgBouncer."""
        return url.replace(self.server.address, self.address)

    def prepare(self):
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(CONFIG.format(server=self.server, bouncer=self))

    def command(self):
        return [find_program("pgbouncer", "pgbouncer"), "pgbouncer.ini"]

    def spawn(self, command, log):
        account = {}
        if os.geteuid() == 0:  # PgBouncer does not run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        return Process(command, self.folder / log, cwd=self.folder, **account)
