"""Combines the metrics and probes of the child processes of `consume --processes`."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from eventbus.operations.metrics.catalogue import CATALOGUE, PROCESSES_UP, RESTARTS, MetricSample
from eventbus.operations.metrics.inspector import ANSWER_TIMEOUT, answers
from eventbus.processes.child_supervisor import ChildProcess, ChildSupervisor
from eventbus.processes.parent_connection import Question

_Series = tuple[str, tuple[str, ...]]

# A child may itself wait twice: for its loops, and for the broker.
_CHILD_TIMEOUT = 2 * ANSWER_TIMEOUT + 0.5


class ChildMetrics:
    """Asks each child. A dead or silent one's last counters stay in the sums, so none falls."""

    def __init__(self, supervisors: Sequence[ChildSupervisor]) -> None:
        self._supervisors = supervisors
        self._scraping = threading.Lock()
        self._counters: dict[ChildProcess, dict[_Series, MetricSample]] = defaultdict(dict)
        self._of_dead_children: list[MetricSample] = []

    def why_not_live(self) -> list[str]:
        """A child that is down does not count, because it is being replaced."""
        return self._reasons("live", self._up())

    def why_not_ready(self) -> list[str]:
        up = self._up()
        down = [f"{each.name} is not running." for each in self._supervisors if each not in up]
        return down + self._reasons("ready", up)

    def samples(self) -> list[MetricSample]:
        with self._scraping:
            children = list(self._up().values())
            asked = [((child, "own"), child.ask("own")) for child in children]
            asked += [((child, "shared"), child.ask("shared")) for child in children[:1]]
            gauges = []
            for (child, _), answer in answers(asked, _CHILD_TIMEOUT).items():
                for sample in map(MetricSample._make, answer.samples):
                    if CATALOGUE[sample.name].is_counter:
                        self._counters[child][sample.name, sample.labels] = sample
                    else:
                        gauges.append(sample)
            for dead in self._counters.keys() - children:
                last = self._counters.pop(dead).values()
                self._of_dead_children = _combined([*self._of_dead_children, *last])
            counters = [sample for each in self._counters.values() for sample in each.values()]
            return [
                PROCESSES_UP.sample(len(children)),
                RESTARTS.sample(sum(supervisor.restarts for supervisor in self._supervisors)),
                *_combined([*self._of_dead_children, *counters, *gauges]),
            ]

    def _up(self) -> dict[ChildSupervisor, ChildProcess]:
        return {each: child for each in self._supervisors if (child := each.child) and child.is_up}

    def _reasons(self, question: Question, up: dict[ChildSupervisor, ChildProcess]) -> list[str]:
        asked = [(supervisor, child.ask(question)) for supervisor, child in up.items()]
        found = answers(asked, _CHILD_TIMEOUT)
        reasons = []
        for supervisor, child in up.items():
            if supervisor in found:
                reasons += [f"{supervisor.name}: {reason}" for reason in found[supervisor].reasons]
            elif child.is_up:
                reasons.append(f"{supervisor.name} does not answer.")
        return reasons


def _combined(samples: Iterable[MetricSample]) -> list[MetricSample]:
    values: dict[_Series, list[float]] = defaultdict(list)
    for name, labels, value in samples:
        values[name, labels].append(value)
    return [
        MetricSample(name, labels, CATALOGUE[name].combine(each))
        for (name, labels), each in values.items()
    ]
