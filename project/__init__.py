"""The example shop. `make demo` runs it."""

from project.celery import app as celery_app

__all__ = ["celery_app"]
