"""Publishes, forks as a preloading server does, and publishes again in every process."""

import os
import sys

import django

django.setup()

from eventbus import publish  # noqa: E402
from tests.outbox.events import Step  # noqa: E402

publish(Step(walker="parent", number=1), outbox=False)
children = []
for number in range(2):
    if (pid := os.fork()) == 0:
        publish(Step(walker=f"child {number}", number=1), outbox=False)
        # One leaves as multiprocessing does, and one through the interpreter's shutdown.
        (os._exit, sys.exit)[number](0)
    children.append(pid)
statuses = [os.waitpid(pid, 0)[1] for pid in children]
publish(Step(walker="parent", number=2), outbox=False)
sys.exit(any(statuses))
