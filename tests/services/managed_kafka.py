"""Apache Kafka with a policy on topic settings, as managed services have."""

import os

from tests.services.kafka import Kafka
from tests.services.kafka_jars import jars
from tests.services.service import find_program

POLICY = """
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

public class Policy implements CreateTopicPolicy, AlterConfigPolicy {
    public void validate(CreateTopicPolicy.RequestMetadata request) {
        check(request.topic(), request.configs());
    }

    public void validate(AlterConfigPolicy.RequestMetadata request) {
        check(request.resource().name(), request.configs());
    }

    private void check(String topic, Map<String, String> settings) {
        for (String name : List.of("min.cleanable.dirty.ratio", "segment.ms")) {
            if (settings.containsKey(name) && !topic.startsWith("__")) {
                String what = topic.contains("vague") ? "A setting" : name;
                throw new PolicyViolationException(what + " cannot be set here.");
            }
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
"""


class ManagedKafka(Kafka):
    """Refuses `min.cleanable.dirty.ratio` and `segment.ms`.

    It says which it refuses, unless the topic has "vague" in its name.
    """

    def __init__(self):
        names = ("create.topic.policy.class.name", "alter.config.policy.class.name")
        super().__init__(properties=dict.fromkeys(names, "Policy"))

    def prepare(self):
        (self.folder / "Policy.java").write_text(POLICY)
        compiler = find_program("javac", "default-jdk-headless")
        self.run([compiler, "-proc:none", "-cp", jars() / "*", "Policy.java"])
        super().prepare()

    def _java(self, *arguments, **options):
        command = super()._java(*arguments, **options)
        place = command.index("-cp") + 1
        command[place] = f"{command[place]}{os.pathsep}{self.folder}"
        return command
