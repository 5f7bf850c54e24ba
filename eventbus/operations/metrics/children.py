"""The children's metrics and probes, as those of one process."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from eventbus.operations.metrics.catalogue import CATALOGUE, PROCESSES_UP, RESTARTS, MetricSample
from eventbus.operations.metrics.inspector import PATIENCE, answers
from eventbus.processes.child_supervisor import ChildProcess, ChildSupervisor
from eventbus.processes.parent_connection import Question

_Series = tuple[str, tuple[str, ...]]

# A child may itself wait twice: for its loops, and for the broker.
_PATIENCE = 2 * PATIENCE + 0.5


class ChildMetrics:
    """A counter never falls: what a dead or silent child last reported stays in the sum."""

    def __init__(self, slots: Sequence[ChildSupervisor]) -> None:
        self._slots = slots
        self._scraping = threading.Lock()
        self._counted: dict[ChildProcess, dict[_Series, MetricSample]] = defaultdict(dict)
        self._bequeathed: list[MetricSample] = []

    def why_not_live(self) -> list[str]:
        """A child that is down is no reason, because it is being replaced."""
        return self._reasons("live", self._up())

    def why_not_ready(self) -> list[str]:
        up = self._up()
        down = [f"{slot.name} is not running." for slot in self._slots if slot not in up]
        return down + self._reasons("ready", up)

    def samples(self) -> list[MetricSample]:
        with self._scraping:
            children = list(self._up().values())
            asked = [((child, "own"), child.ask("own")) for child in children]
            asked += [((child, "shared"), child.ask("shared")) for child in children[:1]]
            gauges = []
            for (child, _), answer in answers(asked, _PATIENCE).items():
                for sample in map(MetricSample._make, answer.samples):
                    if CATALOGUE[sample.name].is_counter:
                        self._counted[child][sample.name, sample.labels] = sample
                    else:
                        gauges.append(sample)
            for dead in self._counted.keys() - children:
                last = self._counted.pop(dead).values()
                self._bequeathed = _combined([*self._bequeathed, *last])
            counters = [sample for each in self._counted.values() for sample in each.values()]
            return [
                PROCESSES_UP.sample(len(children)),
                RESTARTS.sample(sum(slot.restarts for slot in self._slots)),
                *_combined([*self._bequeathed, *counters, *gauges]),
            ]

    def _up(self) -> dict[ChildSupervisor, ChildProcess]:
        return {slot: child for slot in self._slots if (child := slot.child) and child.is_up}

    def _reasons(self, question: Question, up: dict[ChildSupervisor, ChildProcess]) -> list[str]:
        found = answers(((slot, child.ask(question)) for slot, child in up.items()), _PATIENCE)
        reasons = []
        for slot, child in up.items():
            if slot in found:
                reasons += [f"{slot.name}: {reason}" for reason in found[slot].reasons]
            elif child.is_up:
                reasons.append(f"{slot.name} does not answer.")
        return reasons


def _combined(samples: Iterable[MetricSample]) -> list[MetricSample]:
    values: dict[_Series, list[float]] = defaultdict(list)
    for name, labels, value in samples:
        values[name, labels].append(value)
    return [
        MetricSample(name, labels, CATALOGUE[name].combine(each))
        for (name, labels), each in values.items()
    ]
