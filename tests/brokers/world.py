"""A broker as the contract sees it: through the port alone."""

import contextlib
import functools
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from eventbus.brokers import broker_for
from eventbus.brokers.base import Membership, OutgoingRecord, TopicSpec
from eventbus.clock import uptime
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition
from tests.waiting import wait_until

TIMEOUT = 60


def unique(kind):
    # With a dot, as namespaces and groups have, and as NATS names cannot.
    return f"{kind}.{uuid.uuid4().hex[:12]}"


def connection_to(url, backend=None, /, **options):
    return Connection(alias="default", url=url, service="test", backend=backend, options=options)


@functools.cache
def _writer(url):
    """Shared, since a new Kafka producer waits half a second for its id."""
    return broker_for(connection_to(url)).producer()


class Member:
    """A consumer, and everything that it has been told."""

    def __init__(self, broker, membership):
        self.owned = {}
        self.assignments = []
        self.revocations = []
        self.records = defaultdict(list)
        self.ends = {}
        self.on_assigned = self.on_revoked = lambda partitions: None
        self.consumer = broker.consumer(membership, self)

    def assigned(self, assignments):
        self.assignments.append(list(assignments))
        self.owned |= {each.partition: each for each in assignments}
        self.on_assigned([each.partition for each in assignments])

    def revoked(self, partitions, *, lost):
        self.revocations.append((sorted(partitions), lost))
        self.on_revoked(partitions)
        for partition in partitions:
            del self.owned[partition]
            self.ends.pop(partition, None)

    def poll(self, timeout=0.01):
        for fetched in self.consumer.poll(timeout):
            assert fetched.partition in self.owned
            self.records[fetched.partition] += fetched.records
            if fetched.end is not None:
                self.ends[fetched.partition] = fetched.end

    def offsets(self, partition):
        return [record.offset for record in self.records[partition]]

    def commit(self, partition, level, metadata="", finished=()):
        """Insists, as the runtime does: Kafka may refuse a commit that meets a rebalance."""
        refusals = []

        def accepted():
            refused = self.consumer.commit({partition: Checkpoint(level, metadata, finished)})
            refusals.extend(refused.values())
            return not refused

        wait_until(accepted, 10, lambda: refusals[-1], interval=0.1)


class RunningMember(Member):
    """Polls and confirms its ownership on a thread of its own, as the runtime does."""

    def __init__(self, broker, membership):
        super().__init__(broker, membership)
        self.polls = True
        self.proofs = {}
        """The latest proof of each partition."""
        self.assigned_at = {}
        self.commits_reads = False
        """Whether it commits all that it has read."""
        self._stopping = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._done = self._thread.submit(self._run)

    def assigned(self, assignments):
        self.assigned_at |= {each.partition: uptime() for each in assignments}
        super().assigned(assignments)

    def has_proof(self, partition):
        return partition in self.owned and self.proofs.get(partition, 0) > uptime()

    def stop(self):
        self._stopping.set()
        self._thread.shutdown()
        self._done.result()

    def _run(self):
        with contextlib.closing(self.consumer):
            while not self._stopping.wait(0 if self.polls else 0.02):
                if self.polls:
                    self.poll(0.02)
                if self.commits_reads:
                    self.consumer.commit({p: Checkpoint(end) for p, end in self.ends.items()})
                self.proofs |= self.consumer.confirm_ownership()


class World:
    """One group, and topics that no other test uses."""

    def __init__(self, url, backend=None, /, **options):
        self.broker = broker_for(connection_to(url, backend, **options))
        self.is_built_in = backend is None
        """Only then does a test know what the adapter logs."""
        self.writer = None
        """The producer for `send`, if it needs the options too."""
        self.url = url
        self.admin = self.broker.admin()
        self.group = unique("group")
        self.members = []
        self._stack = contextlib.ExitStack()
        if backend:
            self.writer = self.producer()

    def close(self):
        self._stack.close()

    def topic(self, partitions=1, name=None, **config):
        """Returns its partitions. Settings have underscores for dots."""
        name = name or unique("topic")
        settings = {key.replace("_", "."): str(value) for key, value in config.items()}
        spec = TopicSpec(name=name, partitions=partitions, config=settings)
        self.admin.create_topic(spec, TIMEOUT)
        return [Partition(name, number) for number in range(partitions)]

    def partition(self, records=0, **config):
        (partition,) = self.topic(**config)
        self.write(partition, records)
        return partition

    def producer(self):
        return self._stack.enter_context(contextlib.closing(self.broker.producer()))

    def send(self, *records):
        """Returns their reports."""
        reports, producer = {}, self.writer or _writer(self.url)
        for index, record in enumerate(records):
            producer.send(record, functools.partial(reports.__setitem__, index))
        assert producer.flush(TIMEOUT) == 0
        return [reports[index] for index in range(len(records))]

    def write(self, partition, count):
        record = OutgoingRecord(partition.topic, b"key", b"value", partition=partition.number)
        reports = self.send(*[record] * count)
        # A new partition's leader may refuse the first request, and take the second.
        if skipped := sum("confirmed a later record" in str(each) for each in reports):
            reports = [None] * (count - skipped) + self.send(*[record] * skipped)
        assert reports == [None] * count, set(map(str, reports))

    def join(self, *partitions, group=None, **options):
        topics = sorted({partition.topic for partition in partitions})
        member = Member(
            self.broker, Membership(group=group or self.group, topics=topics, **options)
        )
        self.members.append(member)
        self._stack.callback(member.consumer.close)
        return member

    def run(self, *partitions, group=None, **options):
        """Like `join`, for a member that polls by itself."""
        topics = sorted({partition.topic for partition in partitions})
        member = RunningMember(
            self.broker, Membership(group=group or self.group, topics=topics, **options)
        )
        self._stack.callback(member.stop)
        return member

    def leave(self, member):
        self.members.remove(member)
        member.consumer.close()

    def until(self, condition, timeout=TIMEOUT):
        """Polls every member until the condition holds."""
        __tracebackhide__ = True

        def holds():
            for member in self.members:
                member.poll()
            return condition()

        def state():
            return [(each.owned, each.ends, each.revocations) for each in self.members]

        return wait_until(holds, timeout, state, interval=0)

    def reaches(self, member, partition, end):
        """Returns the offsets that the member has read by then."""
        __tracebackhide__ = True
        self.until(lambda: member.ends.get(partition) == end)
        return member.offsets(partition)

    def position(self, partition):
        positions = self.admin.positions({self.group: [partition.topic]}, TIMEOUT)
        return next(each for each in positions if each.partition == partition)
