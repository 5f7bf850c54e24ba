"""Sagas: a process across aggregates, as a Django model. docs/guides/sagas.md is the manual.

`model.py` and `steps.py` are what a project uses. `definition.py` reads a saga's class, and
`handlers.py` declares it as a subscriber. `instance.py` runs the steps, under the lock of
`rows.py`, and `kept.py` stores early events. `events.py` and `service.py` serve the saga's own
topic, which carries its timeouts and the retries of its kept events.
"""

from django.db.models.signals import class_prepared

from eventbus.sagas.handlers import declare_saga
from eventbus.sagas.model import Saga
from eventbus.sagas.steps import on, on_timeout

__all__ = ["Saga", "on", "on_timeout"]

class_prepared.connect(declare_saga)
