import pytest

from eventbus import Subscriber
from eventbus.consumer.failure_reporter import FailureReporter
from eventbus.models import DeadLetter


@pytest.mark.parametrize(
    ("connection", "command"),
    [
        ("default", "`manage.py eventbus dead-letters replay 7`"),
        ("old bus", "`manage.py eventbus dead-letters replay 7 --connection 'old bus'`"),
    ],
)
def test_the_logged_command_names_the_dead_letters_connection(caplog, connection, command):
    reporter = FailureReporter(Subscriber("billing", connection=connection))

    reporter.dead_lettered(DeadLetter(pk=7))
    reporter.close(60)

    assert command in caplog.text
