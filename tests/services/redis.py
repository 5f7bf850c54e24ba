"""redis-server."""

import redis

from tests.services.service import Service, find_program


class Redis(Service):
    """Its data survives `stop()` and `kill()`, unless `persistent=False`."""

    name = "redis"
    url_template = "redis://{}/0"
    ready_line = "Ready to accept connections"

    def __init__(self, *, port=None, persistent=True, arguments=()):
        super().__init__(port=port)
        self.persistent = persistent
        self.arguments = arguments

    def command(self):
        return [
            find_program("redis-server", "redis-server"),
            *("--bind", self.host, "--port", self.port, "--dir", self.folder, "--save", ""),
            *("--appendonly", "yes" if self.persistent else "no", "--appendfsync", "no"),
            *self.arguments,
        ]

    def client(self, **options):
        return redis.Redis.from_url(self.url, **options)
