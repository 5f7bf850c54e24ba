"""A week of history, stored as a consumer would have."""

import math
import time

from eventbus.brokers.base import OffsetRange
from eventbus.brokers.offsets import position
from eventbus.core.records import Partition
from eventbus.operations.reporting import history
from eventbus.operations.reporting.lag_samples import next_sample

PEAK = 12_500


def store_a_week(config, peak_at):
    """Nine events wait throughout, but for one sample of `PEAK`."""
    now, partition = int(time.time()), Partition(next(iter(config.topics)), 0)
    times = {*range(now - 7 * 86_400 + 1800, now, 1800), *range(now - 86_400 + 300, now, 300)}
    times |= {*range(now - 3590, now, 10), peak_at, peak_at + 1}
    samples = [None]
    for at in sorted(times):
        end = PEAK + int(20 * (at - min(times)) + 150_000 * (1 + math.sin(at / 13_751)))
        commit = end - (PEAK if at == peak_at else 9)
        positions = [position(config.group, partition, OffsetRange(0, end), commit)]
        samples.append(next_sample(samples[-1], config, positions, {}, at, history.STEPS))
    for sample in samples[1:]:
        history.record([sample], config.connection.database)
