import contextlib
import os
import signal
from decimal import Decimal

from celery import Task
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

from eventbus import Defer, Envelope, Event, GiveUp, Record, RetryAfter, Subscriber
from eventbus.executors.celery.redis_state import RedisState
from eventbus.tracing.context import handling
from tests.executors.celery.site.app import app
from tests.executors.celery.site.journal import around, freeze_once, note, wait_at

depot = Subscriber("depot")


class Job(Event, aggregate="job", key="key", name="depot.job"):
    key: str
    number: int = 1
    do: str = ""
    price: Decimal = Decimal(0)


def perform(job, **facts):
    note("start", job, around=around.get(), **facts)
    match job.do:
        case "wait":
            wait_at(job.key)
        case "wait past the soft limit":
            with contextlib.suppress(SoftTimeLimitExceeded):
                wait_at(job.key)
            wait_at(job.key)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ValueError("no such \0 shelf")
        case "give up":
            raise GiveUp("hopeless")
        case "later":
            raise RetryAfter(7)
        case "defer":
            raise Defer(30)
        case "ignore":
            raise Ignore
        case "reject":
            raise Reject("not for me", requeue=True)
    note("end", job)


@depot.handler("job", name="plain")
@app.task
def plain(job: Job):
    if isinstance(job, dict):
        return note("ordinary", Job(**job), handling=handling.get())
    return perform(job, price=repr(job.price))


@depot.handler("job", name="enveloped")
@app.task
def enveloped(envelope: Envelope[Job]):
    facts = [envelope.id, envelope.offset, envelope.attempt, envelope.headers["tenant"]]
    perform(envelope.event, facts=facts, handling=handling.get().record.offset)


@depot.handler("job", name="raw")
@app.task
def raw(record: Record):
    note("record", Job(key=record.key.decode()), record=repr(record))


@depot.handler("job", name="batched", batch=100)
@app.task
def batched(jobs: list[Job]):
    for job in jobs:
        perform(job)


@depot.handler("job", name="timed", timeout=0.5)
@app.task
def timed(job: Job):
    perform(job)


@depot.handler("job", name="late")
@app.task(acks_late=True, reject_on_worker_lost=True)
def late(job: Job):
    perform(job)


@depot.handler("job", name="expiring")
@app.task(expires=0.000001)
def expiring(job: Job):
    perform(job)


@depot.handler("job", name="routed")
@app.task(bind=True)
def routed(self, job: Job):
    perform(job, queue=self.request.delivery_info["routing_key"], id=self.request.id)


@depot.handler("job", name="retrying")
@app.task(bind=True, max_retries=2)
def retrying(self, job: Job, hint: str = ""):
    note("try", job, shown=self.request.argsrepr, hint=hint)
    if job.do == "for ever":
        raise self.retry(countdown=0)
    if self.request.retries:
        return perform(job)
    if job.do == "in an hour":
        raise self.retry(countdown=3600)
    if job.do == "at the gate":
        wait_at(job.key)
        raise self.retry(countdown=0)
    if job.do == "in a moment":
        raise self.retry(countdown=0.5)
    self.retry(countdown=0, throw=False, kwargs={"hint": "again"})
    wait_at(job.key)
    return note("returned", job)


@depot.handler("job", name="autoretrying")
@app.task(autoretry_for=(Exception,), max_retries=2, default_retry_delay=0)
def autoretrying(job: Job):
    perform(job)


class Audited(Task):
    def __call__(self, job):
        self.request.job = job
        note("before", job)
        super().__call__(job)
        if job.do == "fail to commit":
            raise OSError("the commit failed")

    def on_success(self, *_):
        wait_at(self.request.job.key)
        note("on_success", self.request.job)


@depot.handler("job", name="based")
@app.task(base=Audited)
def based(job: Job):
    perform(job)


if os.environ.get("FREEZABLE"):
    _start = RedisState.start

    def start(*arguments):
        verdict = _start(*arguments)
        freeze_once("frozen", "start")
        return verdict

    RedisState.start = start

if not os.environ.get("OLDER_CODE"):

    @depot.handler("job", name="new")
    @app.task
    def new(job: Job):
        perform(job)

    depot.handler("job", name="promoted")(app.task(name="promoted")(new.run))
else:

    @app.task(name="promoted")
    def promoted(argument):
        note("ran unfenced", Job(key="promoted"))
