"""Publishing from a data migration."""

from datetime import timedelta

import pytest
from django.db import connection

from eventbus import schedule
from eventbus.declare.errors import ConfigurationError
from tests.acceptance.site import Site
from tests.outbox.events import Step

MIGRATION = """\
from django.db import migrations

def announce(apps, schema_editor):
    from eventbus import publish, publish_many
    from tests.acceptance.probe import Stepped

    publish(Stepped(order_id="o-1", step=0))
    publish_many([Stepped(order_id="o-1", step=1), Stepped(order_id="o-1", step=2)])

class Migration(migrations.Migration):
    dependencies = {dependencies}
    operations = [migrations.RunPython(announce)]
"""


@pytest.mark.postgres
@pytest.mark.django_db
def test_without_the_table_the_error_names_the_dependency(memory):
    connection.cursor().execute("ALTER TABLE eventbus_outboxrow RENAME TO not_yet")
    with pytest.raises(ConfigurationError, match=r'add \("eventbus", "0001_initial"\) to its'):
        schedule(Step(walker="ann"), delay=timedelta(hours=1))


@pytest.mark.slow
@pytest.mark.parametrize("server", ["postgres", "sqlite", "mariadb"])
def test_the_error_names_a_dependency_that_is_enough(request, tmp_path, spawn, server):
    if server == "sqlite":
        url = f"sqlite:///{tmp_path}/site.sqlite3"
    else:
        running = request.getfixturevalue(server)
        url = running.create_database()
        request.addfinalizer(lambda: running.drop_database(url))
    site = Site(tmp_path / "site", spawn, "memory://", url, migrated=True)
    site.install("")
    folder = site.folder / "shop" / "migrations"
    folder.mkdir()
    (folder / "__init__.py").touch()

    (folder / "0001_announce.py").write_text(MIGRATION.format(dependencies=[]))
    output = site.run("migrate", "shop", "--skip-checks", status=1)
    assert 'add ("eventbus", "0001_initial") to its dependencies' in output

    dependencies = [("eventbus", "0001_initial")]
    (folder / "0001_announce.py").write_text(MIGRATION.format(dependencies=dependencies))
    assert "eventbus.0002" not in site.run("migrate", "shop", "--skip-checks")
    read = (
        "from django.core.management import call_command; call_command('migrate', verbosity=0); "
        "from eventbus.conf import get_connection; from eventbus.outbox.relay import Relay; "
        "print('sent', Relay(get_connection()).drain())"
    )
    assert "sent 3" in site.run("shell", "-c", read)
