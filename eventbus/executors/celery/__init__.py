"""Celery tasks as handlers. A task's outcome comes back through Redis, where its lane is fenced."""

from eventbus.executors.celery.executor import CeleryExecutor

__all__ = ["CeleryExecutor"]
