"""One RabbitMQ node, with a port mapper of its own."""

import kombu

from tests.services.service import Service, find_program, free_port
from tests.spawning import Process

# Erlang would start epmd as a daemon, which outlives the node. This one ends with the group.
WITH_EPMD = '"$0" & exec "$1"'


class RabbitMQ(Service):
    """Durable queues and persistent messages survive `stop()`."""

    name = "rabbitmq"
    url_template = "amqp://guest:guest@{}//"
    ready_line = "Server startup complete"

    def __init__(self, *, port=None, settings=None):
        super().__init__(port=port)
        self.settings = settings or {}

    def prepare(self):
        settings = {"listeners.tcp.1": self.address, **self.settings}
        lines = [f"{name} = {value}\n" for name, value in settings.items()]
        (self.folder / "rabbitmq.conf").write_text("".join(lines))
        (self.folder / "plugins").write_text("[].\n")

    def command(self):
        # The one on the PATH is Debian's wrapper, which runs the machine's own node.
        server = find_program("rabbitmq-server", "rabbitmq-server", ["/usr/lib/rabbitmq/bin"])
        return ["/bin/sh", "-c", WITH_EPMD, find_program("epmd", "rabbitmq-server"), server]

    def spawn(self, command, log):
        env = {
            "HOME": self.folder,
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": free_port(),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+S 1 -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
            ),
            "RABBITMQ_CONF_ENV_FILE": self.folder / "no-env.conf",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "no-advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder,
            "RABBITMQ_LOGS": "-",
        }
        return Process(command, self.folder / log, env=env, cwd=self.folder)

    def connect(self):
        return kombu.Connection(self.url)

    def queued(self, queue):
        """How many messages wait in the queue; None if there is no such queue."""
        with self.connect() as connection:
            try:
                return connection.default_channel.queue_declare(queue, passive=True).message_count
            except connection.channel_errors:
                return None
