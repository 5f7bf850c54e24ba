"""The pure parts of the JetStream adapter."""

import math
import random

import pytest

from eventbus.brokers.jetstream.buffers import PendingAcks, Pull, PullBuffer, Sequencer
from eventbus.core.records import Checkpoint


def pulling(size=100):
    buffer = PullBuffer(size, Sequencer())
    buffer.pull(0)
    return buffer


def deliver(buffer, *sequences, now=0):
    for sequence in sequences:
        buffer.arrived(now)
        buffer.offer(sequence, sequence)


def idle(buffer, pulls):
    """Returns the pulls that follow as each one expires unanswered."""
    sent = []
    for _ in range(pulls):
        buffer.expired(buffer.requested, 0)
        sent.append(buffer.pull(0))
    return sent


def test_it_asks_for_a_full_buffer_at_the_start_and_then_waits():
    buffer = PullBuffer(100, Sequencer())
    assert (buffer.pull(0), buffer.pull(1)) == (Pull(100, 2.0), None)


def test_it_refills_only_when_it_falls_below_half():
    buffer = pulling()
    deliver(buffer, *range(1, 51))
    assert buffer.pull(0) is None
    buffer.take()
    assert buffer.pull(0) is None
    deliver(buffer, 51)
    buffer.take()
    assert buffer.pull(0) == Pull(51, 2.0)


def test_in_steady_traffic_acks_ask_for_the_next_and_no_pull_is_sent():
    buffer = pulling()
    for first in range(1, 2000, 20):
        deliver(buffer, *range(first, first + 20))
        assert len(buffer.take()) == 20
        assert (buffer.pull(0), buffer.next_requests(20, 0)) == (None, 20)


def test_acks_ask_for_no_more_than_there_is_room_for():
    buffer = pulling()
    deliver(buffer, *range(1, 21))
    assert buffer.next_requests(5, 0) == 0
    buffer.take()
    assert buffer.next_requests(500, 0) == 20


def test_in_a_trickle_acks_are_plain():
    buffer = pulling()
    deliver(buffer, 1)
    buffer.take()
    assert buffer.next_requests(1, 0) == 0


def test_idle_pulls_back_off_from_2_to_60_seconds_in_half_seconds_and_one_is_always_open():
    expiries = [pull.expires for pull in idle(pulling(), 120)]
    assert expiries[:3] == [2.5, 3.0, 3.5]
    assert expiries[114:] == [59.5, 60, 60, 60, 60, 60]


@pytest.mark.parametrize(("messages", "expires"), [(10, 23.0), (11, 2.0)])
def test_more_than_ten_messages_bring_the_fast_pace_back(messages, expires):
    buffer = pulling()
    idle(buffer, 41)
    deliver(buffer, *range(1, messages + 1))
    assert idle(buffer, 1)[0].expires == expires


def test_a_short_pull_is_lost_soon_after_it_should_have_expired():
    assert pulling().lost_at == 4.0


def test_a_pull_is_not_lost_while_its_messages_are_still_arriving():
    buffer = pulling()
    deliver(buffer, 1, now=9.0)
    assert buffer.lost_at == 11.0


def test_a_long_pull_is_lost_after_two_missed_heartbeats():
    buffer = pulling()
    assert idle(buffer, 200)[-1] == Pull(100, 60.0, heartbeat=5.0)
    assert buffer.lost_at == 12.0
    buffer.expired(0, now=5.0)
    assert buffer.lost_at == 17.0


def test_after_a_restart_it_asks_again_for_only_the_room_that_is_left():
    buffer = pulling()
    deliver(buffer, *range(1, 31))
    buffer.restart()
    assert buffer.lost_at == math.inf
    assert buffer.pull(0) == Pull(70, 2.0)


def test_a_gap_holds_later_messages_back_and_repeats_are_hidden():
    buffer = pulling()
    deliver(buffer, 1, 4, 5, 1)
    assert (buffer.take(), buffer.missing()) == ([1], [2, 3])
    deliver(buffer, 3, 2, 4)
    assert (buffer.take(), buffer.missing()) == ([2, 3, 4, 5], [])


def test_what_an_earlier_owner_left_comes_first_and_what_it_acked_never():
    buffer = PullBuffer(100, Sequencer(delivered=9, inherited=[4, 7]))
    assert (buffer.missing(), buffer.pull(0)) == ([4, 7], Pull(98, 2.0))
    deliver(buffer, 10, 11, 7, 5, 4)
    assert buffer.take() == [4, 7, 10, 11]


def test_deleted_messages_are_passed_over():
    buffer = pulling()
    deliver(buffer, 1, 1_000_000)
    buffer.sequencer.skip_to(1_000_000)
    assert (buffer.take(), buffer.missing()) == ([1, 1_000_000], [])


def test_a_closed_buffer_is_empty_and_asks_for_nothing():
    buffer = pulling()
    deliver(buffer, *range(1, 30), 40)
    buffer.close()
    deliver(buffer, 30)
    assert (len(buffer.sequencer), buffer.requested, buffer.missing()) == (0, 0, [])
    assert (buffer.pull(0), buffer.next_requests(5, 0)) == (None, 0)


@pytest.mark.parametrize("seed", range(30))
def test_on_a_link_that_loses_and_repeats_it_gives_each_message_once_within_its_size(seed):
    chance, size, total = random.Random(seed), 1 + seed, 300
    buffer, taken = PullBuffer(size, Sequencer()), []
    credit = sent = 0

    def ask(count):
        nonlocal credit
        credit += count
        assert not count or len(buffer.sequencer) + credit <= size

    for _ in range(100_000):
        action = chance.choice(["pull", "ack", "send", "send", "send", "take", "repair", "cut"])
        if action == "pull" and (pull := buffer.pull(0)):
            ask(pull.batch)
        elif action == "ack":
            ask(buffer.next_requests(chance.randint(1, 5), 0))
        elif action == "send" and credit:
            credit -= 1
            repeat = sent == total or (sent and chance.random() < 0.2)
            sent += not repeat
            if chance.random() < 0.9:
                deliver(buffer, chance.randint(1, sent) if repeat else sent)
        elif action == "take":
            taken += buffer.take()
        elif action == "repair":
            for sequence in buffer.missing():
                buffer.offer(sequence, sequence)
        elif action == "cut" and chance.random() < 0.2:
            credit = 0
            buffer.restart()
            buffer.sequencer.saw(sent)
        assert len(buffer.sequencer) <= size
        if len(taken) >= total:
            break
    assert taken == list(range(1, total + 1))


def test_acks_go_in_the_order_of_finishing_once_each_and_the_level_acks_the_rest():
    acks = PendingAcks()
    acks.open = {0: "a", 1: "b", 2: "c", 3: "d", 4: "e"}
    acks.finish(Checkpoint(2, finished=[3, 1, 3]))
    assert (acks.send(), list(acks.open)) == (["d", "b", "a"], [2, 4])


def test_acks_that_were_not_confirmed_are_sent_again():
    acks = PendingAcks()
    acks.due = ["a", "b", "c"]
    acks.send()
    acks.confirm(1)
    acks.resend()
    assert (acks.is_settled, acks.send()) == (False, ["b", "c"])
