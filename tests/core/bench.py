"""An engine on a bench: a test plays the broker, the workers and the clock, one step at a time."""

import math
from collections import defaultdict, deque
from random import Random

from eventbus.core.commands import DeleteRows, LoadRows, Park, SetPaused
from eventbus.core.engine import Engine, EngineLimits, RecoveredState
from eventbus.core.records import Partition, Record
from eventbus.core.work import (
    Delivery,
    DirectRoute,
    Failure,
    HandlerPolicy,
    Outcome,
    PoolSize,
    Progress,
    RawEvent,
    Run,
    lane_key,
)

P0, P1 = Partition("orders", 0), Partition("orders", 1)
ERROR = Failure("ValueError", "bad")


def record(offset, key="a", size=1, partition=P0):
    """A key of "a+b" stands for a record with an event of each, and "-" for no key.

    One of "acme:a" is an aggregate of the tenant "acme".
    """
    return Record(*partition, offset, key.encode(), b"", size=size)


def policy(name="h", **options):
    return HandlerPolicy(name=name, pool="thread", **options)


def offsets(run):
    return [each.record.offset for each in getattr(run, "events", ()) or run.deliveries]


class BenchEvent(RawEvent):
    @property
    def record(self):
        return self.source


class Bench:
    """The database answers at once, unless `database_is_up` is false."""

    def __init__(
        self, *handlers, slots=8, chunks=False, ordering="key", assign=True, tenants=False, **limits
    ):
        self._handlers = handlers or [policy()]
        self._ordering = ordering
        pools = {"thread": PoolSize(slots, chunks, stretches=True)}
        self.random = Random(1)
        self.engine = Engine(
            self._handlers,
            pools,
            self.route,
            EngineLimits(**limits),
            self.random,
            has_tenants=tenants,
        )
        self.now = 0.0
        self.runs = []
        """The open ones."""
        self.said = defaultdict(list)
        """Every command so far, by its class."""
        self.handled = []
        self.paused = set()
        self.database_is_up = True
        self.epoch = 0
        self._lanes = defaultdict(dict)
        self._commands = []
        self._next = defaultdict(int)
        self.before_routing = lambda record: None
        if assign:
            self.assign()

    def route(self, record):
        self.before_routing(record)
        keys = [None if key == "-" else key for key in record.key.decode().split("+") if key]
        return [
            Delivery(
                each.name,
                lane_key(self._ordering, key, record.offset),
                record,
                None,
                i,
                step,
                tenant=_tenant(key),
            )
            for i, key in enumerate(keys)
            for step, each in enumerate(self._handlers)
        ]

    def assign(self, partition=P0, offset=0, metadata="", owned_until=math.inf, **left):
        self.epoch += 1
        self._next[partition] = offset
        self.paused.discard(partition)
        self.engine.assign(partition, self.epoch, offset, metadata)
        self.engine.confirm({partition: owned_until})
        self.engine.claimed(partition, self.epoch, RecoveredState(**left))
        self.step()

    def feed(self, keys, size=1, partition=P0):
        """One record for each of `keys`, at the next offsets."""
        numbered = enumerate(keys, self._next[partition])
        self._next[partition] += len(keys)
        self.fetch([record(at, key, size, partition) for at, key in numbered], None, partition)

    def feed_raw(self, keys, partition=P0):
        """Like `feed`, from a broker that takes its shortcuts."""
        numbered = enumerate(keys, self._next[partition])
        self._next[partition] += len(keys)
        events = [self.raw(record(at, key, 1, partition)) for at, key in numbered]
        self.engine.fetched_raw(partition, events, self._next[partition])
        self.step()

    def raw(self, record):
        route = DirectRoute(self._handlers[0].name, "", self._ordering, self.route)
        return BenchEvent(route, record.offset, record.key, b"", record.size, record)

    def fetch(self, records, end=None, partition=P0):
        self.engine.fetched(partition, records, end)
        self.step()

    @property
    def running(self):
        return sorted(offset for run in self.runs for offset in offsets(run))

    @property
    def fed(self):
        return self._next[P0]

    @property
    def level(self):
        return self.checkpoint().level

    @property
    def rows(self):
        """Each stored offset's state."""
        return {at[0]: row[1] for lane in self._lanes.values() for at, row in lane.items()}

    def checkpoint(self, partition=P0):
        return self.engine.checkpoint(partition, 4096)

    def run_of(self, offset):
        (run,) = (run for run in self.runs if offset in offsets(run))
        return run

    def succeed(self, *which, seconds=1.0):
        for offset in which:
            run = self.run_of(offset)
            self.end(run, len(run.items), seconds=seconds)

    def fail(self, *which, failure=ERROR):
        for offset in which:
            self.end(self.run_of(offset), 0, failure)

    def end(self, run, done, failure=None, seconds=1.0):
        self.runs.remove(run)
        self.handled += offsets(run)[:done]
        self.engine.outcome(Outcome(run, done, failure, seconds))
        self.step()

    def progress(self, offset, **news):
        self.engine.progress(Progress(self.run_of(offset), **news))
        self.step()

    def work(self, seconds=0.0, bad=lambda offset: False):
        """Ends every run at once, for `seconds`. A run fails whole if any of it is `bad`."""
        until = self.now + seconds
        self.step()
        while self.runs or self._advance(until):
            for run in list(self.runs):
                failed = any(map(bad, offsets(run)))
                self.end(run, 0 if failed else len(run.items), ERROR if failed else None)

    def serve(self, keys, seconds, call=lambda key: 0.02):
        """Fetches `keys` unless paused, and lets each call take `call(key)`, for `seconds`.

        Returns the time at which each offset was finished.
        """
        keys, finished, ends, until = deque(keys), {}, {}, self.now + seconds
        while self.now < until:
            while keys and P0 not in self.paused:
                self.feed([keys.popleft() for _ in range(min(10, len(keys)))])
            for run in self.runs:
                if run not in ends:
                    took = sum(call(each.lane) for each in run.deliveries)
                    ends[run] = self.now + took, took
            self._advance(min([until, *(at for at, _ in ends.values())]))
            for run in [run for run, (at, _) in ends.items() if at <= self.now]:
                finished |= dict.fromkeys(offsets(run), self.now)
                self.end(run, len(run.deliveries), seconds=ends.pop(run)[1])
        return finished

    def wait(self, seconds):
        until = self.now + seconds
        while self._advance(until):
            pass

    def replay(self, key):
        for row in self._lanes[key].values():
            row[1] = "held"
        self.engine.lane_released(P0, self.epoch, key)
        self.step()

    def discard(self, key):
        self._lanes[key] = {at: row for at, row in self._lanes[key].items() if row[1] == "held"}
        self.engine.lane_released(P0, self.epoch, key)
        self.step()

    def discard_row(self, key, offset):
        self._lanes[key] = {at: row for at, row in self._lanes[key].items() if at[0] != offset}
        self.engine.lane_released(P0, self.epoch, key)
        self.step()

    def step(self):
        while True:
            for command in self.engine.step():
                self.said[type(command)].append(command)
                if isinstance(command, Run):
                    self.runs.append(command)
                elif isinstance(command, SetPaused):
                    (self.paused.add if command.paused else self.paused.discard)(command.partition)
                elif isinstance(command, Park | DeleteRows | LoadRows):
                    self._commands.append(command)
            deadline = self.engine.deadline
            if self.database_is_up and self._commands:
                commands, self._commands = self._commands, []
                for command in commands:
                    self._answer(command)
            elif deadline > self.now:
                return

    def _advance(self, until):
        deadline = self.engine.deadline
        is_due = deadline <= until
        self.now = deadline if is_due else until
        self.engine.tick(self.now)
        self.step()
        return is_due

    def _answer(self, command):
        if isinstance(command, DeleteRows):
            for delivery in command.deliveries:
                del self._lanes[delivery.lane][_place(delivery)]
        elif isinstance(command, Park):
            if failed := command.failed:
                self._row(failed.delivery)[1] = "failed" if failed.holds_lane else "skipped"
            for delivery in command.waiting:
                self._row(delivery)
            self.engine.parked(command)
        else:
            self.engine.loaded(command, self._page(command))

    def _row(self, delivery):
        return self._lanes[delivery.lane].setdefault(_place(delivery), [delivery.record, "held"])

    def _page(self, load):
        page = []
        for place, (stored, state) in sorted(self._lanes[load.lane].items()):
            if state == "failed":
                return page or None
            if state == "held" and len(page) < load.count:
                page += [each for each in self.route(stored) if _place(each) == place]
        return page


def _place(delivery):
    return delivery.record.offset, delivery.index, delivery.step


def _tenant(key):
    return key.partition(":")[0] if key and ":" in key else None
