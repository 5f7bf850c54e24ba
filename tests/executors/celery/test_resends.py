from eventbus.executors.celery.runs import OpenRun, ResendPolicy


def waiting(since, resends=0):
    return OpenRun(None, f"sent at {since}", {}, queued_at=since, resends=resends)


def chosen(resends, entries, now, empty=False):
    return [entry.queued_at for entry in resends.choose(entries, now, lambda _: empty)]


def test_nothing_is_sent_again_within_a_lease():
    assert chosen(ResendPolicy(30), [waiting(100)], now=129, empty=True) == []


def test_with_an_empty_queue_every_overdue_task_is_sent_again():
    entries = [waiting(100), waiting(101), waiting(120)]
    assert chosen(ResendPolicy(30), entries, now=131, empty=True) == [100, 101]


def test_each_resend_doubles_the_wait():
    entries = [waiting(100, resends=2)]
    assert chosen(ResendPolicy(30), entries, now=219, empty=True) == []
    assert chosen(ResendPolicy(30), entries, now=220, empty=True) == [100]


def test_in_a_full_queue_only_a_task_that_stays_overtaken_is_sent_again():
    resends = ResendPolicy(30)
    resends.taken(105)
    assert chosen(resends, [waiting(100), waiting(110)], now=200) == []
    assert chosen(resends, [waiting(100), waiting(110)], now=215) == [100]


def test_a_queue_that_never_moves_gets_one_probe_at_a_time_ever_more_rarely():
    resends, entries = ResendPolicy(30), [waiting(101), waiting(100)]
    probes = {now: found for now in range(100, 5000) if (found := chosen(resends, entries, now))}
    assert probes == {400: [100], 1000: [100], 2200: [100], 4600: [100]}
