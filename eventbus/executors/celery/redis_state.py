"""What one consumer group's consumers and workers share in Redis. Each change is atomic.

claims            hash    partition -> its owner's claim; "era" -> changes when the state is lost
leases            hash    task id -> who is running it, a beat, and its lanes
tickets:<sender>  hash    task id -> the lowest Celery retry count that may start
news:<sender>     stream  what became of the sender's tasks
roll-call         string  exists while running tasks may be missing from a new era's leases

A task starts only with a ticket, no lease, and every claim it was sent under.
Every call writes, so that a former primary refuses it instead of answering from an old state.
"""

import functools
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, cast

import msgspec
from redis.commands.core import Script

from eventbus.conf import Connection
from eventbus.core.work import Failure, LaneKey
from eventbus.executors.celery.redis_connection import RedisConnection

VERSION = 1
KEEP = 24 * 3600
"""Seconds that a key outlives its last use."""

StartResult = Literal["start", "stale", "fenced", "early"]
ReportKind = Literal["done", "failed", "retry", "refused"]

_KEEP_LEASES = f"redis.call('EXPIRE', KEYS[2], {KEEP})"
_START = f"""
{_KEEP_LEASES}
local ticket = tonumber(redis.call('HGET', KEYS[1], ARGV[1]))
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if lease == ARGV[3] then return 'start' end
local retries = tonumber(ARGV[2])
if not ticket or retries < ticket then return 'stale' end
if lease then return retries > ticket and 'early' or 'stale' end
for i = 4, #ARGV, 2 do
  if redis.call('HGET', KEYS[4], ARGV[i]) ~= ARGV[i + 1] then return 'fenced' end
end
if retries > ticket then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
{_KEEP_LEASES}
return 'start'
"""
_CONFIRM = f"""
{_KEEP_LEASES}
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if not lease or string.sub(lease, 1, #ARGV[2]) ~= ARGV[2] then return 0 end
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return 0 end
for i = 4, #ARGV, 2 do
  if redis.call('HGET', KEYS[4], ARGV[i]) ~= ARGV[i + 1] then return 0 end
end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
return 1
"""
_RENEW = f"""
local lease = redis.call('HGET', KEYS[1], ARGV[1])
if lease and string.sub(lease, 1, #ARGV[2]) ~= ARGV[2] then return end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
redis.call('EXPIRE', KEYS[1], {KEEP})
"""
_POST = f"""
redis.call('XADD', KEYS[3], '*', 'task', ARGV[1], 'kind', kind, 'detail', ARGV[3])
redis.call('EXPIRE', KEYS[3], {KEEP})
"""
_FINISH = f"""
{_KEEP_LEASES}
local kind = ARGV[2]
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if lease and string.sub(lease, 1, #ARGV[4]) ~= ARGV[4] then return end
if not lease and ARGV[5] == 'held' then return end
redis.call('HDEL', KEYS[2], ARGV[1])
if kind ~= 'retry' then
  redis.call('HDEL', KEYS[1], ARGV[1])
else
  local ticket = tonumber(redis.call('HGET', KEYS[1], ARGV[1]))
  if not ticket then
    kind = 'refused'
  elseif ticket < tonumber(ARGV[6]) then
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[6])
  end
end
{_POST}
"""
_END_UNSTARTED = f"""
{_KEEP_LEASES}
local kind = ARGV[2]
local lease = redis.call('HGET', KEYS[2], ARGV[1])
if lease then return lease end
local ticket = tonumber(redis.call('HGET', KEYS[1], ARGV[1]))
if not ticket or tonumber(ARGV[4]) < ticket then return end
redis.call('HDEL', KEYS[1], ARGV[1])
{_POST}
"""
_WITHDRAW = f"""
local kind = ARGV[2]
if redis.call('HDEL', KEYS[1], ARGV[1]) == 0 then return end
if redis.call('HEXISTS', KEYS[2], ARGV[1]) == 1 then return end
{_POST}
"""
_CLAIM = f"""
local era = redis.call('HGET', KEYS[1], 'era')
if not era or string.sub(era, 1, #ARGV[2]) ~= ARGV[2] then
  era = ARGV[1]
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'era', era)
  redis.call('SET', KEYS[2], '1', 'PX', ARGV[3])
end
for i = 4, #ARGV do redis.call('HSET', KEYS[1], ARGV[i], ARGV[1]) end
redis.call('EXPIRE', KEYS[1], {KEEP})
return {{era, redis.call('PTTL', KEYS[2])}}
"""


class ReportDetail(msgspec.Struct, frozen=True, omit_defaults=True):
    sent: float = 0.0
    """The `sent` of the copy that a worker took."""
    seconds: float = 0.0
    failure: Failure | None = None
    retries: int = 0
    countdown: float = 0.0
    duplicates: tuple[int, ...] = ()
    """The places in the run of the deliveries that `dedupe` skipped."""


class TaskReport(NamedTuple):
    task_id: str
    kind: ReportKind
    detail: ReportDetail


class TaskLease(msgspec.Struct, frozen=True, array_like=True):
    """Marks a task as running while `beat` keeps changing, so no two clocks are compared."""

    holder: str
    beat: int
    seconds: float
    worker: str
    pid: int
    lanes: dict[str, list[LaneKey]]

    @property
    def signature(self) -> bytes:
        """How the stored lease begins, whatever its beat."""
        return b'["%b",' % self.holder.encode()


class RedisSnapshot(NamedTuple):
    era: str | None
    claims: dict[str, str]
    tickets: set[str]
    leases: dict[str, TaskLease]


# A failure's exception stays in its process.
_encode = msgspec.json.Encoder(enc_hook=lambda exception: None).encode
_decode_detail = msgspec.json.Decoder(ReportDetail).decode
_decode_lease = msgspec.json.Decoder(TaskLease).decode


def beat_interval(lease: float) -> float:
    return min(lease / 5, 1.0)


class RedisState:
    """Every method raises `RedisError` if Redis is away, and may safely be called again."""

    def __init__(self, redis: RedisConnection, connection: Connection, group: str) -> None:
        self.redis = redis
        self._prefix = connection.prefixed(f"eventbus:{VERSION}:{connection.alias}:{group}:")
        self._claims, self._leases = self._prefix + "claims", self._prefix + "leases"

    def is_current(self, claim: str) -> bool:
        """False if an earlier server issued it: its state may have been rolled back."""
        issuer, server = claim.partition("/")[0], self.redis.server
        return issuer == server or not (issuer and server)

    def claims_are_valid(self, found: RedisSnapshot, claims: Mapping[str, str]) -> bool:
        """Whether a task sent under these claims could start."""
        return all(found.claims.get(p) == c and self.is_current(c) for p, c in claims.items())

    # The consumer's side.

    def claim(self, partitions: Iterable[str], recovery_wait: float) -> tuple[str, str, float]:
        """Returns the claim, the era, and the seconds left of its recovery wait."""
        with self.redis.client() as client:
            client.ping()
        server = f"{self.redis.server}/"
        claim = server + uuid.uuid4().hex[:16]
        era, left = self._run(
            _CLAIM,
            [self._claims, self._prefix + "roll-call"],
            [claim, server, max(1, round(recovery_wait * 1000)), *partitions],
        )
        return claim, era.decode(), max(left, 0) / 1000

    def leases(self) -> tuple[str | None, dict[str, TaskLease]]:
        """Returns the era, and the leases that it holds by task id."""
        with self.redis.client() as client:
            pipeline = client.pipeline().expire(self._claims, KEEP)
            _, era, leases = pipeline.hget(self._claims, "era").hgetall(self._leases).execute()
        return era.decode() if era else None, _leases(leases)

    def issue_tickets(self, sender: str, task_ids: Iterable[str]) -> None:
        tickets = self._tickets(sender)
        with self.redis.client() as client:
            pipeline = client.pipeline(transaction=False)
            pipeline.hset(tickets, mapping=dict.fromkeys(task_ids, 0))
            pipeline.expire(tickets, KEEP).execute()

    def withdraw(self, task_id: str) -> None:
        """No copy starts from now on. Unless one is running, it is reported as "refused"."""
        self._run_for(task_id, _WITHDRAW, "refused", _encode(ReportDetail()))

    def read(self, sender: str, after: bytes, wait: float) -> tuple[bytes, list[TaskReport]]:
        with self.redis.client() as client:
            found = client.xread({self._reports(sender): after}, block=max(1, round(wait * 1000)))
        reports = []
        for position, entry in found[0][1] if found else ():
            after = position
            detail = _decode_detail(entry[b"detail"])
            reports.append(TaskReport(entry[b"task"].decode(), entry[b"kind"].decode(), detail))
        return after, reports

    def snapshot(self, sender: str, read: bytes) -> RedisSnapshot:
        """Also keeps the keys alive, and trims the reports that have been read."""
        tickets = self._tickets(sender)
        with self.redis.client() as client:
            pipeline = client.pipeline()
            pipeline.hgetall(self._claims).hkeys(tickets).hgetall(self._leases)
            pipeline.expire(self._claims, KEEP).expire(tickets, KEEP)
            pipeline.xtrim(self._reports(sender), minid=read, approximate=False)
            stored, task_ids, leases, *_ = pipeline.execute()
        claims = {name.decode(): claim.decode() for name, claim in stored.items()}
        era = claims.pop("era", None)
        return RedisSnapshot(era, claims, {each.decode() for each in task_ids}, _leases(leases))

    def discard(self, sender: str, task_ids: Collection[str]) -> None:
        if task_ids:
            with self.redis.client() as client:
                client.hdel(self._tickets(sender), *task_ids)

    def delete_sender(self, sender: str) -> None:
        with self.redis.client() as client:
            client.delete(self._tickets(sender), self._reports(sender))

    def fail_lost(self, task_id: str, lease: TaskLease, failure: Failure) -> None:
        """Fails a task whose process is dead, unless its lease has changed since."""
        detail = _encode(ReportDetail(failure=failure))
        self._run_for(task_id, _FINISH, "failed", detail, _encode(lease), "held", 0)

    # The worker's side.

    def start(
        self, task_id: str, retries: int, lease: TaskLease, claims: Mapping[str, str]
    ) -> StartResult:
        """A retry is "early" while the try that sent it is still running."""
        result = self._run_for(task_id, _START, retries, _encode(lease), *_flat(claims))
        return cast(StartResult, result.decode())

    def confirm(self, task_id: str, lease: TaskLease, claims: Mapping[str, str]) -> bool:
        """Renews a lease, but only if its task could still start.

        The lease alone proves nothing, since `renew` puts it back. The ticket does: it is deleted
        when a consumer fails the task as lost.
        """
        stored = _encode(lease)
        return bool(self._run_for(task_id, _CONFIRM, lease.signature, stored, *_flat(claims)))

    def renew(self, task_id: str, lease: TaskLease) -> None:
        """Also puts back a lease that Redis has lost."""
        self._run(_RENEW, [self._leases], [task_id, lease.signature, _encode(lease)])

    def finish(
        self, task_id: str, lease: TaskLease, kind: ReportKind, detail: ReportDetail
    ) -> None:
        self._run_for(task_id, _FINISH, kind, _encode(detail), lease.signature, "", detail.retries)

    def end_unstarted(
        self, task_id: str, retries: int, kind: ReportKind, detail: ReportDetail
    ) -> TaskLease | None:
        """Ends the task, unless this copy is stale. If it is running, returns its lease instead."""
        lease = self._run_for(task_id, _END_UNSTARTED, kind, _encode(detail), retries)
        return _decode_lease(lease) if lease else None

    def _run(self, script: str, keys: list[str], arguments: list[Any]) -> Any:
        with self.redis.client() as client:
            return _script(script)(keys, arguments, client)

    def _run_for(self, task_id: str, script: str, *arguments: Any) -> Any:
        """KEYS are the tickets, leases, reports and claims. ARGV[1] is the task's id."""
        sender = task_id.rpartition("-")[0]
        keys = [self._tickets(sender), self._leases, self._reports(sender), self._claims]
        return self._run(script, keys, [task_id, *arguments])

    def _tickets(self, sender: str) -> str:
        return f"{self._prefix}tickets:{sender}"

    def _reports(self, sender: str) -> str:
        return f"{self._prefix}news:{sender}"


@functools.cache
def _script(text: str) -> Any:
    no_client: Any = None
    return Script(no_client, text.encode())


def _flat(claims: Mapping[str, str]) -> list[str]:
    return [word for pair in claims.items() for word in pair]


def _leases(stored: Mapping[bytes, bytes]) -> dict[str, TaskLease]:
    return {task_id.decode(): _decode_lease(lease) for task_id, lease in stored.items()}
