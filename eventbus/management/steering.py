"""What `pause`, `resume` and `seek` have in common."""

import getpass
from argparse import ArgumentParser, Namespace

from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.operations.actions.controls import topic_named
from eventbus.operations.health.subscribers import Refused, subscriber_named


def add_target_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("subscriber", help="as `eventbus handlers` lists it")
    parser.add_argument("--partition", type=int, metavar="N", help="only this partition")
    parser.add_argument("--topic", help="which topic, if the subscriber reads several")


def target_of(options: Namespace) -> tuple[SubscriberConfig, Partition | None]:
    config = subscriber_named(options.subscriber)
    if options.partition is not None:
        return config, Partition(topic_named(config, options.topic), options.partition)
    if options.topic is not None:
        raise Refused("--topic needs --partition. Without both, it is the whole subscriber.")
    return config, None


def operator() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):
        return "the command line"
