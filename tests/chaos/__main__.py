import argparse
import contextlib
import itertools
import os
import random
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import django

from tests.chaos.audit import ORDERS
from tests.chaos.run import ALL, KILLS, LASTING, Chaos, on_the_database
from tests.services import Kafka, Postgres, Redis
from tests.spawning import Process

parser = argparse.ArgumentParser("make chaos")
parser.add_argument("--broker", choices=["kafka", "database"], default="kafka")
parser.add_argument("--events", type=int, default=100_000, help=f"a multiple of {ORDERS}")
parser.add_argument("--kills", type=int, default=63)
parser.add_argument("--lasting", type=int, default=26, help="freezes, black holes, locks, deploys")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
options = parser.parse_args()
os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
folder, numbers = Path(tempfile.mkdtemp(prefix="eventbus-chaos-")), itertools.count()
print(f"Seed {options.seed}. The logs are in {folder}.")

with contextlib.ExitStack() as stack:

    def spawn(command, **keywords):
        return stack.enter_context(Process(command, folder / f"{next(numbers)}.log", **keywords))

    kafka, kills, lasting = None, on_the_database(KILLS), on_the_database(LASTING)
    if options.broker == "kafka":
        kafka, kills, lasting = stack.enter_context(Kafka()), KILLS, [*LASTING]
    servers = [stack.enter_context(each) for each in (Redis(persistent=False), Postgres())]
    chaos = Chaos(folder / "site", spawn, kafka, *servers, seed=options.seed, say=print)
    faults = chaos.plan(kills, options.kills) + chaos.plan(lasting, options.lasting)
    random.Random(options.seed).shuffle(faults)
    found = chaos.run(options.events, faults)

print(f"{options.events:,} events to {len(ALL)} subscribers. Faults: {dict(chaos.faults)}.")
print(
    f"{found.lost} lost, {found.twice} effects twice, {found.out_of_order} orders out of order, "
    f"{found.dead_letters} dead letters."
)
sys.exit(any(astuple(found)))
