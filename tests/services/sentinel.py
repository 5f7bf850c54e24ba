"""Redis Sentinel."""

import redis

from tests.services.service import Service, find_program

MASTER_NAME = "main"


class Sentinel(Service):
    """Watches `primary` as MASTER_NAME. Two of them must agree that it is down."""

    name = "sentinel"
    url_template = "sentinel://{}"
    ready_line = "+monitor master"

    def __init__(self, primary, *, password, primary_password):
        super().__init__()
        self.primary = primary
        self.password = password
        self.primary_password = primary_password

    def prepare(self):
        (self.folder / "sentinel.conf").write_text(
            f"bind {self.host}\n"
            f"port {self.port}\n"
            f"requirepass {self.password}\n"
            f"sentinel monitor {MASTER_NAME} {self.primary.host} {self.primary.port} 2\n"
            f"sentinel auth-pass {MASTER_NAME} {self.primary_password}\n"
            f"sentinel down-after-milliseconds {MASTER_NAME} 2000\n"
            f"sentinel failover-timeout {MASTER_NAME} 4000\n"
        )

    def command(self):
        program = find_program("redis-server", "redis-server")
        return [program, self.folder / "sentinel.conf", "--sentinel"]

    def client(self):
        return redis.Redis(self.host, self.port, password=self.password, protocol=2)
