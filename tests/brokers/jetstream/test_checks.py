"""What JetStream cannot do is refused before anything runs."""

import pytest
from django.core.checks import run_checks


@pytest.fixture
def check(settings, only_own_declarations):
    def messages(url="nats://127.0.0.1:4222", **connection):
        settings.EVENTBUS = {"default": {"URL": url, "SERVICE": "shop", **connection}}
        return [(each.id, f"{each.msg} {each.hint}") for each in run_checks(tags=["eventbus"])]

    return messages


def test_what_it_can_do_passes(check):
    topic = {"PARTITIONS": 1, "CONFIG": {"retention.ms": 1000, "cleanup.policy": "delete"}}
    assert check(TOPICS={"order": topic}, OPTIONS={"buffer_size": 10, "token": "secret"}) == []


def test_partitions_compaction_and_kafkas_own_settings_are_refused_only_on_nats(check):
    topic = {"PARTITIONS": 6, "CONFIG": {"cleanup.policy": "compact", "segment.ms": 1000}}
    found = dict(check(TOPICS={"order": topic}))
    assert list(found) == ["eventbus.E040", "eventbus.E041", "eventbus.E042"]
    assert found["eventbus.E040"].startswith(
        'EVENTBUS["default"]["TOPICS"]["order"] has 6 partitions, but a topic on nats:// has at '
        'most 1. Set "PARTITIONS" to 1.'
    )
    assert check("kafka://127.0.0.1:9092", TOPICS={"order": topic}) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"buffersize": 5}, 'is not an option for NATS. Did you mean "buffer_size"?'),
        ({"allow_reconnect": True}, "is not an option for NATS."),
        ({"buffer_size": 0}, "has a wrong value. Expected `int` >= 1."),
        ({"tls": True}, "has a wrong value. Expected `SSLContext`"),
    ],
)
def test_a_wrong_option_is_named(check, options, words):
    ((code, line),) = check(OPTIONS=options)
    assert code == "eventbus.E003"
    assert words in line
