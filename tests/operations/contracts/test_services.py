"""Today's code against the lock files of other services."""

import pytest

from tests.operations.contracts.conftest import contracts, placed
from tests.operations.contracts.test_upgrades import hook

PRODUCER = {"handled": False}
READER = {}
OWN_KEY = """
class OrderEvent(Event, aggregate="order", key="id", name="order.placed"):
    id: str
"""
PAID = '\nclass Paid(OrderEvent, name="order.paid"):\n    pass\n'


@pytest.fixture
def against(release):
    def run(ours, our_role, theirs, their_role):
        release(theirs, SERVICE="other", **their_role)
        contracts("write", "other.lock", "--accept")
        release(ours, **our_role)
        return contracts("check", "other.lock")

    return run


@pytest.mark.parametrize(
    ("written", "read", "subject"),
    [
        (placed("a: int", "b: str"), placed("a: int"), None),
        (placed("a: int"), placed("a: str"), None),
        (placed("a: int"), placed("a: int", "b: str"), "order.placed b"),
        (placed("comment: str"), placed("note: str = ''"), "order.placed note"),
        (placed("s: Literal['a', 'b']"), placed("s: Literal['a']"), "order.placed s"),
        (placed("c: str", options='key="c"'), placed(), "order.placed order_id"),
        (placed(options='name="new", aliases=["order.placed"]'), placed(), "new"),
        (placed(options='name="new"'), placed(), "new"),
        (placed(options='name="new"'), placed(options='aliases=["new"]'), None),
        (placed() + PAID, placed(), None),
        # The reader has its own name for the key, which it gets from the record.
        (
            placed(),
            OWN_KEY,
            None,
        ),
    ],
)
def test_the_producer_and_the_reader_each_see_the_same_break(against, written, read, subject):
    as_producer = against(written, PRODUCER, read, READER)
    assert as_producer.breaks == [(subject, "The service")] * bool(subject)
    as_reader = against(read, READER, written, PRODUCER)
    assert as_reader.breaks == [(subject, "Today")] * bool(subject)
    assert bool(as_producer.error) == bool(as_reader.error) == bool(subject)


def test_the_finding_names_the_service_and_its_subscribers(against):
    result = against(placed(), PRODUCER, placed("a: int"), READER)
    assert 'The service "other" (billing) cannot read' in result.output
    assert result.error == "1 break against other.lock."


def test_an_event_that_the_other_service_does_not_handle_cannot_break_it(against):
    assert against(placed(), PRODUCER, placed("a: int"), PRODUCER).error is None


def test_topics_that_differ(against):
    moved = {**PRODUCER, "AGGREGATES": {"order": {"TOPIC": "orders"}}}
    result = against(placed(), moved, placed(), READER)
    assert 'published to the topic "orders", and read from "order"' in result.output
    assert result.error


def test_key_types_that_differ_matter_only_if_the_reader_states_one(against):
    long = {"AGGREGATES": {"order": {"KEY_TYPE": "long"}}}
    assert against(placed(), PRODUCER | long, placed(), READER).error is None
    assert against(placed(), PRODUCER, placed(), long).breaks == [("order.placed", "The service")]


def test_formats_that_differ_are_a_warning(against):
    result = against(placed(), PRODUCER, placed(), {"AGGREGATES": {"order": {"FORMAT": "json"}}})
    assert (result.error, result.warnings) == (None, [("order.placed", "The service")])


def test_an_event_that_is_handled_there_and_gone_here_is_a_warning(against):
    result = against(placed(), PRODUCER, placed() + PAID, READER)
    assert (result.error, result.warnings) == (None, [("order.paid", "The service")])


def test_when_both_handle_an_event_a_reader_of_fewer_fields_is_no_break(against):
    result = against(placed("a: int"), READER, placed(), READER)
    assert (result.error, result.warnings) == (None, [("order.placed a", "Today")])


def test_publishes_settles_who_writes(against):
    fewer, more = placed(), placed("a: int")
    assert "say so in its PUBLISHES" in against(fewer, READER, more, READER).output
    for ours, theirs in (({"PUBLISHES": []}, READER), (READER, {"PUBLISHES": ["order"]})):
        assert against(fewer, ours, more, theirs).output == "other.lock: no breaks.\n"
    assert against(more, READER, fewer, {"PUBLISHES": ["order"]}).error


def test_our_upgrade_is_run_and_theirs_is_a_warning(against):
    read = placed("b: int", hook("data.setdefault('b', data.get('a'))"))
    assert against(read, READER, placed("a: int"), PRODUCER).output == "other.lock: no breaks.\n"
    result = against(placed("a: int"), PRODUCER, read, READER)
    assert (result.error, result.warnings) == (None, [("order.placed b", "The service")])


def test_a_service_with_nothing_in_common_is_pointed_out(against):
    theirs = 'class Sent(Event, aggregate="mail", name="order.placed"):\n    a: int'
    assert "shares no topic" in against(placed(), READER, theirs, PRODUCER).output


def test_every_file_is_checked_although_one_cannot_be_read(against):
    against(placed(), PRODUCER, placed("a: int"), READER)
    contracts("write")
    result = contracts("check", "gone.lock", "other.lock", "events.lock")
    assert result.output.endswith("events.lock: no breaks.\n")
    assert result.error.startswith("gone.lock cannot be read: no such file or directory.")
    assert result.error.endswith("1 break against other.lock.")
