import pytest
from django.core.exceptions import ImproperlyConfigured

from eventbus import conf
from eventbus.conf import get_connection
from eventbus.declare.errors import ConfigurationError

AT = 'EVENTBUS["default"]'
NAME_RULE = "Use up to 200 letters, digits, dots, dashes and underscores."


def test_a_url_and_a_service_are_enough(configure):
    connection = get_connection()
    assert (connection.alias, connection.scheme) == ("default", "kafka")
    assert (connection.database, connection.topic_of("order")) == ("default", "order")


def test_the_namespace_prefixes_an_aggregates_topic(configure):
    configure(NAMESPACE="staging", AGGREGATES={"order": {"TOPIC": "orders.v1"}})
    assert get_connection().topic_of("order") == "staging.orders.v1"
    assert get_connection().topic_of("cart") == "staging.cart"


def test_numbers_may_come_from_the_environment_as_text(configure):
    configure(DRAIN_TIMEOUT="2.5", OUTBOX_NOTIFY="false", TOPICS={"order": {"PARTITIONS": "6"}})
    connection = get_connection()
    assert (connection.drain_timeout, connection.outbox_notify) == (2.5, False)
    assert connection.topics["order"].partitions == 6


def test_a_connection_is_the_same_object_until_the_settings_change(configure):
    first = get_connection()
    assert get_connection() is first
    assert get_connection("default") is get_connection(alias="default") is first
    configure(SERVICE="other")
    assert get_connection().service == "other"


def test_a_login_shows_in_neither_the_address_nor_the_repr(configure):
    configure(URL="nats://me:hunter@2@127.0.0.1:1/", OPTIONS={"password": "hunter"})
    assert get_connection().address == "127.0.0.1:1"
    assert repr(get_connection()) == "<Connection settings>"


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"NAMSPACE": "a"}, f'{AT} has no setting "NAMSPACE". Did you mean "NAMESPACE"?'),
        ({"namespace": "a"}, f'{AT} has no setting "namespace". Did you mean "NAMESPACE"?'),
        (
            {"AGGREGATES": {"order": {"TOPICS": "a"}}},
            f'{AT}["AGGREGATES"]["order"] has no setting "TOPICS". Did you mean "TOPIC"?',
        ),
        (
            {"LIMITS": {7: 1}},
            f'{AT}["LIMITS"] has no setting "7". Choose from: DEPTH, EVENTS, SIZE.',
        ),
        ({"URL": "host:9092"}, f'{AT}["URL"] has no scheme. Write it as "kafka://host:9092".'),
        ({"URL": None}, f'{AT}["URL"] has a wrong value. Expected `str`, got `None`.'),
        ({"SERVICE": "my shop"}, f'{AT}["SERVICE"] has a wrong value. {NAME_RULE}'),
        ({"SERVICE": "shop\n"}, f'{AT}["SERVICE"] has a wrong value. {NAME_RULE}'),
        ({"TOPICS": {"a b": {}}}, f"""{AT}["TOPICS"] has the wrong key 'a b'. {NAME_RULE}"""),
        (
            {"AGGREGATES": {"order": "orders.v1"}},
            f'{AT}["AGGREGATES"]["order"] has a wrong value. Expected `dict`, got `str`.',
        ),
        (
            {"MIDDLEWARE": "a.b"},
            f'{AT}["MIDDLEWARE"] has a wrong value. Expected `list`, got `str`.',
        ),
        (
            {"COMMIT_INTERVAL": 0},
            f'{AT}["COMMIT_INTERVAL"] has a wrong value. Expected `float` > 0.0.',
        ),
        (
            {"DRAIN_TIMEOUT": float("inf")},
            f'{AT}["DRAIN_TIMEOUT"] has a wrong value. Expected `float` <= 86400.0.',
        ),
        (
            {"DATABASE": "othr"},
            f'{AT}["DATABASE"] is "othr", which is not in DATABASES. Did you mean "other"?',
        ),
    ],
)
def test_a_wrong_setting_is_named_by_its_path(configure, keys, text):
    configure(**keys)
    with pytest.raises(ConfigurationError) as raised:
        get_connection()
    assert [str(raised.value)] == [str(each) for each in conf.configuration_errors()] == [text]


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ({}, "The EVENTBUS setting is missing or empty."),
        ("kafka://127.0.0.1:1", "The EVENTBUS setting is not a dictionary."),
        ({"URL": "memory://", "SERVICE": "shop"}, "EVENTBUS names no connection."),
        ({"default": "memory://"}, f"{AT} is not a dictionary."),
        ({"main": {}}, 'EVENTBUS has no connection "default".'),
        ({"default": {"URL": "memory://"}}, f'{AT} lacks "SERVICE".'),
    ],
)
def test_a_wrong_shape_is_explained(settings, setting, problem):
    settings.EVENTBUS = setting
    with pytest.raises(ConfigurationError) as raised:
        get_connection()
    assert raised.value.problem == problem


def test_a_misspelt_required_setting_is_not_also_reported_as_missing(settings):
    settings.EVENTBUS = {"default": {"URL": "memory://", "SERVCE": "shop"}}
    assert [each.fix for each in conf.configuration_errors()] == ['Did you mean "SERVICE"?']


def test_an_aggregate_that_cannot_name_a_topic_needs_one(configure):
    with pytest.raises(ConfigurationError, match='Give it a "TOPIC"'):
        get_connection().topic_of("sales order")


def test_a_database_without_autocommit_is_refused(settings, monkeypatch):
    """F29"""
    monkeypatch.setitem(settings.DATABASES["default"], "AUTOCOMMIT", False)
    settings.EVENTBUS = {"default": {"URL": "memory://", "SERVICE": "shop"}}

    with pytest.raises(ImproperlyConfigured, match='has "AUTOCOMMIT": False'):
        get_connection()
