from eventbus.brokers.base import BrokerError, MetadataTooLarge
from eventbus.consumer.broker_thread import Committer
from eventbus.core.records import Checkpoint, Partition

P = Partition("order", 0)


class Refusing:
    def __init__(self, *errors):
        self.errors, self.sent = list(errors), []

    def commit(self, checkpoints):
        self.sent.append(checkpoints[P])
        return {P: self.errors.pop(0)} if self.errors else {}


def committer():
    made = Committer("shop", 4096, lambda accepted: None)
    made.committed[P] = Checkpoint(0)
    return made


def test_metadata_that_the_broker_refuses_is_left_out_and_kept_shorter():
    commits, broker = committer(), Refusing(MetadataTooLarge())
    commits.offer(P, Checkpoint(5, "x" * 300))

    assert commits.flush(broker)
    assert (broker.sent[-1], commits.metadata_limit) == (Checkpoint(5), 150)


def test_acks_that_could_not_be_sent_go_with_the_next_commit():
    commits, broker = committer(), Refusing(BrokerError())
    commits.offer(P, Checkpoint(0, finished=[2]))
    assert not commits.flush(broker)

    commits.offer(P, Checkpoint(1, finished=[0]))

    assert commits.flush(broker)
    assert broker.sent[-1] == Checkpoint(1, finished=[2, 0])


def test_an_unchanged_checkpoint_is_not_sent():
    commits, broker = committer(), Refusing()
    commits.offer(P, Checkpoint(0))

    assert (commits.flush(broker), broker.sent) == (True, [])
