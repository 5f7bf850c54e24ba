"""How far `manage.py eventbus cutover` has come."""

from django.db import models

from eventbus.models.base import Table


class Cutover(Table):
    """The log's database has a row for the copy. Each connection has a row in its `DATABASE`."""

    id = models.BigIntegerField(primary_key=True)
    """`log_key("log")`, or `log_key(service, channel)`"""
    finished = models.BooleanField(default=False)
    """Until a connection's row has this, nothing of that connection may use the new broker."""
