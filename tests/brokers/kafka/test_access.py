"""A broker whose access rules forbid one of a member's topics."""

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from eventbus.brokers.base import OutgoingRecord, PartialAnswer
from tests.brokers.kafka.test_cluster import PROTOCOLS, keeps_working
from tests.services import Kafka
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def guarded(start_module_service):
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    return start_module_service(Kafka(properties=properties))


class Rule:
    """Once a topic has a rule, all that no rule allows is forbidden."""

    def __init__(self, kafka, topic, allowed):
        self._admin = kafka.admin()
        self._fields = (
            *(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL, "User:ANONYMOUS", "*"),
            *(allowed, AclPermissionType.ALLOW),
        )
        (created,) = self._admin.create_acls([AclBinding(*self._fields)]).values()
        created.result(60)
        wait_until(lambda: self._admin.describe_acls(AclBindingFilter(*self._fields)).result(60))

    def lift(self):
        (deleted,) = self._admin.delete_acls([AclBindingFilter(*self._fields)]).values()
        deleted.result(60)


@pytest.fixture(params=PROTOCOLS)
def world(request, open_world, guarded):
    return open_world(guarded.url, **PROTOCOLS[request.param])


MAY_SEE, MAY_NOT_SEE = AclOperation.DESCRIBE, AclOperation.DESCRIBE_CONFIGS


@pytest.mark.parametrize("allowed", [MAY_SEE, MAY_NOT_SEE], ids=["seen", "hidden"])
@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_forbidden_topic_waits_alone_until_it_is_allowed(world, guarded, said, allowed, when):
    """F45"""
    forbidden, other = world.partition(2), world.partition()
    if when == "later":
        member = world.join(forbidden, other)
        keeps_working(world, member, [forbidden], 2)
    rule = Rule(guarded, forbidden.topic, allowed)
    if when == "at the start":
        member = world.join(forbidden, other)

    world.until(lambda: [line for line in said() if "authorization failed" in line.lower()])
    world.write(other, 3)

    keeps_working(world, member, [other], 3)
    rule.lift()
    wait_until(lambda: world.send(OutgoingRecord(forbidden.topic, b"k", b"v")) == [None])
    assert world.reaches(member, forbidden, 3) == [0, 1, 2]


def test_the_lag_of_the_other_topics_is_still_known(world, guarded):
    forbidden, other = world.partition(), world.partition(2)
    Rule(guarded, forbidden.topic, MAY_NOT_SEE)

    with pytest.raises(PartialAnswer, match=forbidden.topic) as partial:
        world.admin.positions({world.group: [forbidden.topic, other.topic]}, 60)

    assert [(each.partition, each.lag) for each in partial.value.positions] == [(other, 2)]
