"""Statements that go straight to libpq behave as those of a cursor do."""

from datetime import timedelta

import pytest
from django.db import connections, transaction

from eventbus.database.drivers import fetch_row

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def read_a_time():
    connection = connections["default"]
    with transaction.atomic():
        connection.cursor().execute("SELECT 1")
        return fetch_row(connection, "SELECT %s::timestamptz", ["2026-01-01 12:00Z"])[0]


def test_a_time_follows_a_change_of_the_time_zone_settings(settings):
    assert read_a_time().utcoffset() == timedelta(0)

    settings.TIME_ZONE, settings.USE_TZ = "Europe/Oslo", False

    assert read_a_time().isoformat() == "2026-01-01T13:00:00"
