"""Celery tasks as handlers. A task's outcome comes back through Redis, where its lane is fenced."""

from eventbus.executors.celery.executor import CeleryExecutor
from eventbus.executors.celery.settings import mistakes

__all__ = ["CeleryExecutor", "mistakes"]
