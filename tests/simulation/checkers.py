"""The promises, each as a check of a scenario's recorded history."""

from collections import defaultdict

from eventbus.core import metadata
from eventbus.core.lanes import LaneState
from tests.simulation.history import (
    Buried,
    Changed,
    Committed,
    Discarded,
    Dispatched,
    Ended,
    Evicted,
    Finished,
    Forgotten,
    Measured,
    Mended,
    Started,
    Stored,
    Usurped,
)
from tests.simulation.scenario import LARGEST_RECORD


class Broken(AssertionError):
    """A promise was not kept."""


def nothing_is_lost(scenario, history):
    """No row is deleted unhandled, and all below the last commit is handled or has a row."""
    ledger, levels = _Ledger(scenario), {}
    for event in history:
        ledger.note(event)
        if type(event) is Forgotten and not ledger.is_safe(event.task):
            raise Broken(f"The row of {event.task} was deleted, but it never succeeded.")
        if type(event) is Committed:
            levels[event.partition] = event.level
    for task in scenario.handler_of:
        if task.offset < levels.get(task.partition, 0) and not ledger.is_safe(task):
            raise Broken(f"{task} is lost.")


def no_commit_passes_unfinished_work(scenario, history):
    ledger, unsafe = _Ledger(scenario), list(scenario.handler_of)
    for event in history:
        ledger.note(event)
        if type(event) is not Committed:
            continue
        if len(event.metadata) > scenario.metadata_limit:
            raise Broken(f"The metadata of {event} is too long.")
        finished = metadata.decode(event.level, event.metadata).ranges
        unsafe = [task for task in unsafe if not ledger.is_safe(task)]
        for task in unsafe:
            if task.partition == event.partition and (
                task.offset < event.level or any(task.offset in run for run in finished)
            ):
                raise Broken(f"{event} passes {task}, which is unfinished.")


def lanes_keep_their_order(scenario, history):
    """A lane never skips. Only a new owner, or a resend, may take it back to an earlier task."""
    next_place, last_epoch, passed, superseded = {}, {}, set(), set()
    for event, tasks in _calls(history, passed):
        places = {}
        if type(event) is Ended and event.succeeded:
            superseded.update(t for task in event.call.tasks for t in scenario.superseded_by(task))
        for task, epoch in tasks:
            if task in passed:
                continue
            lane = scenario.lane_of[task]
            order = scenario.lanes[lane]
            place = order.index(task)
            if type(event) is Ended:
                if event.succeeded:
                    next_place[lane], last_epoch[lane] = place + 1, epoch
                continue
            expected = places.get(lane, next_place.get(lane, 0))
            may_skip = passed | superseded | {*scenario.superseded_by(task)}
            if skipped := [each for each in order[expected:place] if each not in may_skip]:
                raise Broken(f"{task} overtook {skipped[0]}.")
            may_repeat = scenario.policies[scenario.handler_of[task]].pool == "celery"
            may_rewind = lane not in places and (may_repeat or last_epoch.get(lane) != epoch)
            if place < expected and not may_rewind:
                raise Broken(f"{task} ran again, after {order[expected - 1]}, with no new owner.")
            places[lane] = place + 1


def no_old_copy_has_the_last_word(scenario, history):
    successes, passed = [], set()
    for event, tasks in _calls(history, passed):
        if type(event) is Ended and event.succeeded:
            successes += [task for task, _ in tasks]
    last, newest = {}, {}
    for task in successes:
        if task not in passed:
            lane = scenario.lane_of[task]
            last[lane], newest[lane] = task, max(task, newest.get(lane, task))
    for lane, task in last.items():
        if task != newest[lane]:
            raise Broken(f"{task} had the last word, after {newest[lane]}.")


def a_lane_runs_one_call_at_a_time(scenario, history):
    running, usurped = {}, set()
    for event in history:
        if type(event) is Usurped:
            usurped.add(event.epoch)
        elif type(event) is Ended:
            del running[event.call]
        elif type(event) is Started:
            lanes = {scenario.lane_of[task] for task, _ in _accountable(event.call, usurped)}
            for other in running:
                if any(scenario.lane_of[task] in lanes for task, _ in _accountable(other, usurped)):
                    raise Broken(f"{event.call} started while {other} was running.")
            running[event.call] = None


def an_evicted_member_begins_nothing(scenario, history):
    """However late it hears of it. A Celery task is stopped by the next owner's claim instead."""
    evicted = set()
    for event in history:
        if type(event) is Evicted:
            evicted.add(event.epoch)
        elif type(event) is Started and not event.call.fenced and evicted & {*event.call.epochs}:
            raise Broken(f"{event.call} began after its consumer had been evicted.")


def a_run_has_one_tenant(scenario, history):
    for event in history:
        if type(event) is Dispatched and len({scenario.tenant_of[t] for t in event.tasks}) > 1:
            raise Broken(f"{event} mixes tenants.")


def each_process_keeps_its_rates(scenario, history):
    """No run comes before the time that the earlier ones have used up, less a timer's slack."""
    used_until = defaultdict(float)
    for event in history:
        if type(event) is not Dispatched:
            continue
        policy = scenario.policies[scenario.handler_of[event.tasks[0]]]
        scope = {"tenant": scenario.tenant_of, "aggregate": scenario.lane_of}.get(
            policy.rate_per, {}
        )
        keys = [(event.consumer, policy.name, scope.get(task)) for task in event.tasks]
        if policy.rate and any(event.at < used_until[key] - 1e-9 for key in keys):
            raise Broken(f"{event} is ahead of its rate.")
        for key in keys if policy.rate else ():
            used_until[key] = max(used_until[key], event.at - 0.02) + 1 / policy.rate


def states_change_as_drawn(scenario, history):
    for event in history:
        if isinstance(event, Changed):
            allowed = event.before.successors
            # One step may end a lane's wait and start its run.
            if event.in_step and "READY" in allowed:
                allowed = [*allowed, *LaneState.READY.successors]
            if event.after.name not in allowed:
                raise Broken(f"{event.before} became {event.after.name}.")


def memory_is_bounded(scenario, history):
    limits, fetch = scenario.limits, scenario.fetch_size
    widest = max(
        (len({scenario.lane_of[task] for task in each}) for each in scenario.tasks_at.values()),
        default=0,
    )
    bound = Measured(
        unfinished=limits.max_pending,
        unfinished_bytes=2 * limits.max_pending_bytes + (fetch + 1) * LARGEST_RECORD,
        buffered=limits.max_pending + fetch,
        # Those of unfinished records, of skips just stored, moved to rows, and revived from them.
        lanes=limits.max_pending * (2 * widest + 2),
    )
    for event in history:
        if type(event) is Measured and any(map(int.__gt__, event, bound)):
            raise Broken(f"{event} is more than {bound}.")


def a_broken_aggregate_stops_no_other(scenario, history):
    for event in history:
        if type(event) is Mended and event.waiting:
            raise Broken(f"These waited for another aggregate's fix: {event.waiting}")


def everything_finishes(scenario, history):
    if history[-1] != Finished([]):
        raise Broken(f"It never came to rest: {history[-1]}")


CHECKERS = (
    nothing_is_lost,
    states_change_as_drawn,
    a_run_has_one_tenant,
    each_process_keeps_its_rates,
    no_commit_passes_unfinished_work,
    a_lane_runs_one_call_at_a_time,
    an_evicted_member_begins_nothing,
    lanes_keep_their_order,
    a_broken_aggregate_stops_no_other,
    everything_finishes,
    no_old_copy_has_the_last_word,
    memory_is_bounded,
)


class _Ledger:
    def __init__(self, scenario):
        self._scenario = scenario
        self._settled, self._rows = set(), set()

    def note(self, event):
        kind = type(event)
        if kind is Ended and event.succeeded:
            self._settled.update(self._scenario.finished_by(event.call))
        elif kind is Discarded:
            self._settled.add(event.task)
        elif kind is Stored:
            self._rows.add(event.task)
        elif kind is Forgotten:
            self._rows.discard(event.task)

    def is_safe(self, task):
        return task in self._settled or task in self._rows


def _accountable(call, usurped):
    """Nothing can stop the threads of a consumer that has been replaced without its knowing."""
    pairs = zip(call.tasks, call.epochs, strict=True)
    return [(task, epoch) for task, epoch in pairs if call.fenced or epoch not in usurped]


def _calls(history, passed):
    """Each start and end. `passed` collects the tasks that their lanes may go on without."""
    usurped = set()
    for event in history:
        kind = type(event)
        if kind is Started or kind is Ended:
            yield event, _accountable(event.call, usurped)
        elif kind is Usurped:
            usurped.add(event.epoch)
        elif kind is Discarded or (kind is Buried and not event.holds_lane):
            passed.add(event.task)
