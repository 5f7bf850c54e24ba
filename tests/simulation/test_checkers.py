"""Each checker catches an engine with a mistake that a real one could have."""

import dataclasses
import math

import msgspec
import pytest

from eventbus.core import metadata
from eventbus.core.commands import DeleteRows, Park, SetPaused
from eventbus.core.engine import Engine
from eventbus.core.lanes import LaneState, Phase
from eventbus.core.records import Checkpoint
from eventbus.core.work import Outcome
from tests.simulation import checkers
from tests.simulation.scenario import Scenario
from tests.simulation.world import World


class AcksFailures(Engine):
    def outcome(self, outcome):
        super().outcome(Outcome(outcome.run, outcome.done + 1) if outcome.failure else outcome)


class DeletesRowsOnLoading(Engine):
    def loaded(self, command, rows):
        self._commands.append(DeleteRows(command.partition, command.epoch, rows or ()))
        super().loaded(command, rows)


class CommitsWhatItFetched(Engine):
    def checkpoint(self, partition, metadata_limit):
        return Checkpoint(self._partitions[partition].acks.next)


class ListsAllAboveTheLevelAsFinished(Engine):
    def checkpoint(self, partition, metadata_limit):
        acks = self._partitions[partition].acks
        ranges = [range(acks.level + 1, acks.next)] if acks else []
        return Checkpoint(
            acks.level,
            metadata.encode(acks.level, metadata.FinishedOffsets(ranges), metadata_limit),
        )


class AcksBeforeTheRowIsDurable(Engine):
    def step(self):
        commands = super().step()
        for command in commands:
            if isinstance(command, Park):
                super().parked(command)
        return commands

    def parked(self, command):
        pass


class IgnoresHandovers(Engine):
    def claimed(self, partition, epoch, left):
        super().claimed(partition, epoch, dataclasses.replace(left, running_elsewhere=()))


class IgnoresHolds(Engine):
    def claimed(self, partition, epoch, left):
        super().claimed(partition, epoch, dataclasses.replace(left, held=()))


class LoadsRowsBackwards(Engine):
    def loaded(self, command, rows):
        super().loaded(command, rows and rows[::-1])


class RunsRowsBeforeTheFetchHasPassedThem(Engine):
    def claimed(self, partition, epoch, left):
        super().claimed(partition, epoch, dataclasses.replace(left, stored_below=0))


class RedoesOnlyTheFirstRecord(Engine):
    """As if metadata that did not fit were cut from the bottom."""

    def checkpoint(self, partition, metadata_limit):
        level = self._partitions[partition].acks.level
        if not (finished := self._partitions[partition].acks._finished()) or len(finished[-1]) < 2:
            return Checkpoint(level)
        top = metadata.FinishedOffsets([finished[-1][-1:]])
        return Checkpoint(level, metadata.encode(level, top, metadata_limit))


class TrustsItsProofForEver(Engine):
    def confirm(self, proofs):
        super().confirm(dict.fromkeys(proofs, math.inf))


class LetsWorkersBeginAtAnyTime(Engine):
    """After a freeze, a worker may wake before the loop does."""

    def step(self):
        commands = super().step()
        for active in self._dispatcher.active_runs.values():
            active.run.begin_by = math.inf
        return commands


class ResumesAPartitionThatIsDraining(Engine):
    def outcome(self, outcome):
        super().outcome(outcome)
        for owner in self._partitions.values():
            if owner.phase is Phase.DRAINING:
                owner.phase = Phase.ACTIVE


class RetriesAStoppedLane(Engine):
    def step(self):
        for owner in self._partitions.values():
            for lane in owner.lanes.values():
                if lane.state is LaneState.STOPPED:
                    lane.retry_at = None
        return super().step()


class NeverPauses(Engine):
    def step(self):
        return [command for command in super().step() if not isinstance(command, SetPaused)]


class KeepsEveryFailingLaneInMemory(Engine):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._parking._has_room = lambda owner, lanes: True


class TakesHungLanesForBusy(Engine):
    def progress(self, progress):
        super().progress(msgspec.structs.replace(progress, hung=False))


class NeverResumes(Engine):
    def step(self):
        return [each for each in super().step() if not isinstance(each, SetPaused) or each.paused]


class MissesReplays(Engine):
    def lane_released(self, partition, epoch, key):
        pass


class ForgetsTenants(Engine):
    def __init__(self, policies, pools, route, *more, **options):
        def without_tenants(record):
            return [msgspec.structs.replace(each, tenant=None) for each in route(record)]

        super().__init__(policies, pools, without_tenants, *more, **options)


class ForgetsItsRates(Engine):
    def step(self):
        for queue in self._dispatcher.queues.values():
            if queue.limiter:
                queue.limiter._allows_at.clear()
        return super().step()


class FinishesTheSupersededAtOnce(Engine):
    def step(self):
        commands = super().step()
        for active in self._dispatcher.active_runs.values():
            for lane in active.lanes if active.queue.policy.debounce else ():
                while lane.running > 1 and not lane.queue[0].stored:
                    lane.owner.leave_backlog(lane.queue[:1])
                    lane.owner.acks.ack(lane.queue.pop(0).record.offset)
                    lane.running -= 1
        return commands


class RunsStretchesBesideLanes(Engine):
    def step(self):
        stretches, lanes = self._stretches, {owner: owner.lanes for owner in self._stretches._open}
        for owner in lanes:
            owner.lanes = {}
        stretches.dispatch()
        for owner, own in lanes.items():
            owner.lanes = own
        return super().step()


class NeverSplitsAStretchThatHangs(Engine):
    def step(self):
        self._stretches._look = lambda *arguments: None
        return super().step()

    def progress(self, progress):
        if not progress.run.events:
            super().progress(progress)


class CommitsPastItsStretch(Engine):
    def checkpoint(self, partition, metadata_limit):
        owner = self._partitions[partition]
        if owner.stretch and not owner.acks.has_unfinished:
            return Checkpoint(owner.stretch.events[-1].offset + 1)
        return super().checkpoint(partition, metadata_limit)


def rare(checker, engine):
    """A fault that shows only after hundreds of scenarios."""
    return pytest.param(checker, engine, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("checker", "engine"),
    [
        (checkers.nothing_is_lost, AcksFailures),
        (checkers.nothing_is_lost, DeletesRowsOnLoading),
        (checkers.no_commit_passes_unfinished_work, CommitsWhatItFetched),
        (checkers.no_commit_passes_unfinished_work, ListsAllAboveTheLevelAsFinished),
        (checkers.no_commit_passes_unfinished_work, AcksBeforeTheRowIsDurable),
        (checkers.a_lane_runs_one_call_at_a_time, IgnoresHandovers),
        (checkers.an_evicted_member_begins_nothing, TrustsItsProofForEver),
        rare(checkers.an_evicted_member_begins_nothing, LetsWorkersBeginAtAnyTime),
        (checkers.lanes_keep_their_order, IgnoresHolds),
        (checkers.lanes_keep_their_order, LoadsRowsBackwards),
        (checkers.lanes_keep_their_order, RunsRowsBeforeTheFetchHasPassedThem),
        rare(checkers.no_old_copy_has_the_last_word, RedoesOnlyTheFirstRecord),
        (checkers.states_change_as_drawn, ResumesAPartitionThatIsDraining),
        (checkers.states_change_as_drawn, RetriesAStoppedLane),
        (checkers.no_commit_passes_unfinished_work, FinishesTheSupersededAtOnce),
        (checkers.no_commit_passes_unfinished_work, CommitsPastItsStretch),
        (checkers.lanes_keep_their_order, RunsStretchesBesideLanes),
        (checkers.a_broken_aggregate_stops_no_other, NeverSplitsAStretchThatHangs),
        (checkers.a_run_has_one_tenant, ForgetsTenants),
        (checkers.each_process_keeps_its_rates, ForgetsItsRates),
        (checkers.memory_is_bounded, NeverPauses),
        (checkers.memory_is_bounded, KeepsEveryFailingLaneInMemory),
        (checkers.a_broken_aggregate_stops_no_other, TakesHungLanesForBusy),
        (checkers.everything_finishes, NeverResumes),
        (checkers.everything_finishes, MissesReplays),
    ],
)
def test_a_checker_catches_a_broken_engine(checker, engine):
    with pytest.raises(checkers.Broken):
        for scenario in map(Scenario, range(3_000)):
            checker(scenario, World(scenario, engine).live())
