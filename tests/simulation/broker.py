"""A broker and one consumer group. Only a partition's current owner may fetch or commit."""

import itertools
from bisect import bisect_left
from operator import attrgetter

from eventbus.core.records import Checkpoint
from tests.simulation.history import Committed, Evicted

SESSION = 0.6
_OFFSET = attrgetter("offset")


class Broker:
    def __init__(self, world):
        self._world = world
        self._scenario = scenario = world.scenario
        self._epochs = itertools.count(1)
        self.written = [0 for _ in scenario.logs]
        self.commits = [Checkpoint(log[0].offset) for log in scenario.logs]
        self.owners = [None for _ in scenario.logs]

    def write(self, number, count):
        self.written[number] = min(self.written[number] + count, len(self._scenario.logs[number]))
        if assignment := self.owners[number]:
            assignment.consumer.fetch_soon(assignment)

    def end(self, number):
        log, written = self._scenario.logs[number], self.written[number]
        return log[written].offset if written < len(log) else self._scenario.ends[number]

    def read(self, number, position):
        """Some records, and the log's end if they reach it."""
        log, written = self._scenario.logs[number], self.written[number]
        first = bisect_left(log, position, key=_OFFSET)
        last = min(written, first + self._scenario.fetch_size)
        return log[first:last], self.end(number) if last == written else None

    def owns(self, assignment):
        return self.owners[assignment.number] is assignment

    def commit(self, assignment, checkpoint):
        if self.owns(assignment) and checkpoint != self.commits[assignment.number]:
            self.commits[assignment.number] = checkpoint
            self._world.record(Committed(assignment.number, checkpoint.level, checkpoint.metadata))

    def heartbeat(self, consumer):
        """Returns the assignments that are still the consumer's."""
        consumer.heard_at = self._world.clock.now
        return [
            assignment
            for assignment in self.owners
            if assignment and assignment.consumer is consumer
        ]

    def evict_if_silent(self, consumer):
        if self._world.clock.now - consumer.heard_at >= SESSION:
            for assignment in filter(None, self.owners):
                if assignment.consumer is consumer:
                    self._world.record(Evicted(assignment.epoch))
                    assignment.evicted = True
                    self.take_back(assignment)

    def take_back(self, assignment):
        if self.owns(assignment):
            self.owners[assignment.number] = None
            self._world.clock.after(self._world.delay(0.1), self.give_out, assignment.number)

    def give_out(self, number):
        members = [
            each for each in self._world.consumers if each.is_reachable and not each.stopping
        ]
        members = [each for each in members if number not in each.assignments]
        if not members:
            self._world.clock.after(0.1, self.give_out, number)
            return
        consumer = self._world.random.choice(members)
        self.owners[number] = consumer.assigned(number, next(self._epochs), self.commits[number])
