"""nats-server with JetStream."""

from tests.services.service import Service, find_program


class Nats(Service):
    name = "nats"
    url_template = "nats://{}"
    ready_line = "Server is ready"

    def __init__(self, *, port=None, arguments=()):
        super().__init__(port=port)
        self.arguments = arguments

    def command(self):
        return [
            find_program("nats-server", "nats-server"),
            *("-js", "--addr", self.host, "--port", self.port, "--store_dir", self.folder),
            *self.arguments,
        ]
