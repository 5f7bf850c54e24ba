"""One server of each kind for a whole pytest run.

The main pytest process owns the servers, since it outlives every xdist worker. It starts one when
a test first asks for it; workers ask over a Unix socket.
"""

import contextlib
import os
import threading
from multiprocessing.connection import Client, Listener

from tests.services import SERVICES


class Owner:
    def __init__(self):
        self._locks = {name: threading.Lock() for name in SERVICES}
        self._answers = {}
        self._stack = contextlib.ExitStack()
        self._address = None

    def url(self, name):
        """A failure to start is remembered, so that it costs its time only once."""
        with self._locks[name]:
            if name not in self._answers:
                try:
                    self._answers[name] = self._find_or_start(SERVICES[name])
                except Exception as error:
                    self._answers[name] = error
        return _unwrap(self._answers[name])

    def serve(self):
        """Returns the address for a `Borrower`."""
        if self._address is None:
            listener = self._stack.enter_context(Listener(family="AF_UNIX", backlog=64))
            self._address = listener.address
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self._address

    def close(self):
        self._stack.close()

    def _find_or_start(self, kind):
        return os.environ.get(kind.variable()) or self._stack.enter_context(kind()).url

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._answer, args=[listener.accept()], daemon=True).start()

    def _answer(self, connection):
        with connection:
            name = connection.recv()
            try:
                answer = self.url(name)
            except Exception as error:
                answer = error
            connection.send(answer)


class Borrower:
    def __init__(self, address):
        self._address = address

    def url(self, name):
        with Client(self._address) as connection:
            connection.send(name)
            return _unwrap(connection.recv())


def _unwrap(answer):
    if isinstance(answer, Exception):
        raise answer
    return answer
