"""A run, as threads and Celery workers carry it out and report on it."""

from eventbus.core.work import Failure, Outcome, Progress
from tests.simulation.history import Call, Ended, Started
from tests.simulation.scenario import task_of

_CUT_AFTER = 0.025
_HUNG_AFTER = 0.4
_LEASE = 0.3


class Job:
    """A thread's job dies with its consumer. A Celery task lives on, but cannot start if fenced."""

    def __init__(self, world, consumer, run):
        self._world = world
        self._consumer = consumer
        self._run = run
        policies = world.scenario.policies[run.handler]
        self._is_batch = policies.batch is not None
        self.in_celery = policies.pool == "celery"
        self._tasks = tasks = [task_of(delivery) for delivery in run.items]
        self._assignments = {task.partition: consumer.assignments[task.partition] for task in tasks}
        self._todo = [tasks] if self._is_batch else [[task] for task in tasks]
        self._done = 0
        self._seconds = 0.0
        self.call = None
        self.over = False
        self._after = world.clock.after if self.in_celery else consumer.after
        self._after(world.delay(0.1 if self.in_celery else 0.002), self._next)

    @property
    def senders(self):
        lane_of = self._world.scenario.lane_of
        return [(lane_of[task], self._assignments[task.partition]) for task in self._tasks]

    def cancel(self):
        if self.over:
            return
        self._todo.clear()
        if self.call is None:
            self._finish()
        else:
            self._report(Progress(self._run, self._done))

    def die(self):
        if not (self.in_celery or self.over):
            self.over = True
            if self.call:
                self._world.record(Ended(self.call, self._world.chance(0.5) and not self._is_bad()))

    def _next(self):
        world = self._world
        if self.over:
            return
        is_barred = (
            self._is_fenced_out() if self.in_celery else world.clock.now >= self._run.begin_by
        )
        if not self._todo or is_barred:
            self._finish()
            return
        tasks = self._todo.pop(0)
        epochs = [self._assignments[task.partition].epoch for task in tasks]
        self.call = call = Call(tasks, epochs, fenced=self.in_celery)
        world.record(Started(call))
        if self.in_celery:
            world.celery_jobs.append(self)
        elif not self._is_batch and world.chance(0.05):
            # The handler has returned a future.
            self._todo.clear()
            self._report(Progress(self._run, self._done, frees_slot=True))
        seconds = 1.0 if world.chance(0.01) else world.delay(world.scenario.slowest_call)
        hangs = not world.mended and not world.scenario.hanging.isdisjoint(tasks)
        self._seconds += seconds
        if self._todo and (hangs or seconds > _CUT_AFTER):
            self._after(_CUT_AFTER, self.cancel)
        if hangs or seconds > _HUNG_AFTER:
            self._after(_HUNG_AFTER, self._declare_hung)
        if hangs:
            world.when_mended.append(self._end)
        else:
            self._after(seconds, self._end)

    def _is_fenced_out(self):
        claims = self._world.database.claims
        stale = [each for each in self._assignments.values() if claims[each.number] is not each]
        for assignment in stale:
            self._consumer.post(self._consumer.superseded, assignment)
        return bool(stale)

    def _is_bad(self):
        return not self._world.mended and not self._world.scenario.poison.isdisjoint(
            self.call.tasks
        )

    def _declare_hung(self):
        if self.call and not self.over:
            replaced = self._world.scenario.replaces_hung
            self._report(Progress(self._run, self._done, hung=True, frees_slot=replaced))

    def _end(self):
        if self.over:
            return
        world, call, failure = self._world, self.call, None
        if world.clock.now < world.outages.get(world.scenario.handler_of[call.tasks[0]], 0):
            failure = Failure("ConnectionError", "")
        elif (self._is_bad() and world.scenario.poison_defers) or world.chance(0.02):
            wait = world.random.choice([0, 0.05, 0.5])
            failure = Failure("Defer", "", retry_after=wait, deferred=True, requested=True)
        elif self._is_bad() or world.chance(world.scenario.flakiness):
            wait = 0.1 if world.chance(0.1) else None
            failure = Failure("Error", "", retry=not world.chance(0.1), retry_after=wait)
        world.record(Ended(call, failure is None))
        self.call = None
        if self.in_celery:
            world.celery_jobs.remove(self)
            if world.chance(0.05):
                self._todo.append(call.tasks)
                world.clock.after(_LEASE, self._next)
                return
        if failure:
            self._finish(failure)
        else:
            self._done += len(call.tasks)
            self._next()

    def _finish(self, failure=None):
        self.over = True
        outcome = Outcome(self._run, self._done, failure, self._seconds)
        late = self._world.delay(0.5) if self._world.chance(0.05) else 0
        if late:
            self._world.clock.after(late, self._consumer.post, self._consumer.ended, outcome)
        else:
            self._consumer.post(self._consumer.ended, outcome)

    def _report(self, progress):
        self._consumer.post(self._consumer.engine.progress, progress)
