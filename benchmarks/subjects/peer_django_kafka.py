"""django-kafka, storing each offset after its event is handled."""

from typing import Any

import django
from django.conf import settings

from benchmarks.subjects.work import CONSUMER, JOB, chosen, decode

settings.configure(INSTALLED_APPS=["django.contrib.contenttypes", "django_kafka"])
django.setup()

from django_kafka.consumer import Consumer, Topics  # noqa: E402
from django_kafka.topic import TopicConsumer  # noqa: E402

handle = chosen()


class Orders(TopicConsumer):
    name = JOB["topic"]

    def consume(self, message: Any) -> None:
        handle(decode(message.headers(), message.value()))


class Subject(Consumer):
    topics = Topics(Orders())
    config = {**CONSUMER, "enable.auto.offset.store": False}


Subject().start()
