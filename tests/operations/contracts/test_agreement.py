"""The judgement agrees with what happens to random events that pass through the real formats.

`EVENTBUS_CONTRACT_SEEDS=5000` tries more of them.
"""

import collections
import os
import random
import sys
from datetime import UTC, datetime

import msgspec
import pytest

from eventbus.conf import get_connection
from eventbus.core.records import Record
from eventbus.formats import DecodeError, Draft, format_for
from eventbus.formats.payloads import decoder_for, encode_event
from eventbus.operations.contracts.comparison import compare_events
from eventbus.operations.contracts.introspection import contract_of
from eventbus.operations.contracts.lock import VERSION, Lock, read_lock, write_lock
from eventbus.operations.contracts.mismatches import Cause
from tests.operations.contracts.random_events import (
    CHANGES,
    Generator,
    load,
    optional_keys,
    same,
    source,
    value_of,
)

FORMATS = ["cloudevents", "spring", "eventuate", "json"]


def through_a_format(event, reader, aggregate):
    format = format_for(get_connection(), aggregate)
    draft = Draft(
        id="e-1",
        source="shop",
        type="order.placed",
        aggregate_type=aggregate,
        aggregate_id="o-1",
        time=datetime.now(UTC),
        data=encode_event(event),
        topic="order",
    )
    value, headers = format.write(draft)
    (message,) = format.read(Record("order", 0, 0, b"o-1", value, headers, 0))
    return decoder_for(reader)(message)


class Release:
    def __init__(self, root, path):
        self.root, self.module = root, load(root)
        contract = contract_of(self.module.Root, [get_connection()], [])
        write_lock(path, Lock(version=VERSION, service="shop", events=(contract,)))
        (self.contract,) = read_lock(path).events

    def harm_to(self, reader, chance, tries):
        """What first goes wrong when `reader` reads this release's events, if anything does."""
        names = {each.field_name for each in reader.root.walk()}
        names = sorted(names - {each.field_name for each in self.root.walk()})
        for _ in range(tries):
            event = value_of(self.root, self.module, chance, names)
            try:
                read = through_a_format(event, reader.module.Root, chance.choice(FORMATS))
            except DecodeError as error:
                return f"{msgspec.json.encode(event)}: {error}"
            if not same(event, read, optional_keys(reader.root)):
                return f"{event} is read as {read}"
        return None


def disagreement(writer, reader, changes, chance):
    """Returns whether a break was predicted, and how that differs from what happened."""
    predicted = compare_events(writer.contract, reader.contract)
    if not is_clear(predicted, writer, reader, changes):
        return bool(predicted), None
    harm = writer.harm_to(reader, chance, 5000 if predicted else 40)
    if bool(predicted) == bool(harm):
        return bool(predicted), None
    findings = [(each.path, each.problem) for each in predicted]
    code = f"# The writer\n{source(writer.root)}\n# The reader\n{source(reader.root)}"
    return bool(predicted), f"{changes}\n{code}\nPredicted: {findings}\nHappened: {harm}"


def is_clear(predicted, writer, reader, changes):
    """False where the values alone cannot tell what is right."""
    # A field that goes while another of its type appears is taken for a rename, even if it is not.
    guessed = all(each.cause is Cause.RENAMED and each.silent for each in predicted)
    if predicted and guessed and changes != ["rename_field"]:
        return False
    # A reader that takes anything gets bytes as base64, as it would from any producer.
    written, read = source(writer.root), source(reader.root)
    return not (written.count("bytes") > read.count("bytes") and "Any" in read)


def changed_event(chance):
    """A random event, the same after one or two random changes, and the names of those."""
    generator = Generator(chance)
    changes = chance.choices(CHANGES, k=chance.choice([1, 1, 1, 2]))
    changed = None
    while changed is None:
        root = changed = generator.event()
        for change in changes:
            changed = changed and generator.mutate(changed, change)
    return root, changed, [change.__name__ for change in changes]


def run(seeds, configure, tmp_path):
    configure(AGGREGATES={name: {"FORMAT": name} for name in FORMATS})
    verdicts, wrong = collections.Counter(), []
    for seed in seeds:
        chance = random.Random(seed)
        root, changed, changes = changed_event(chance)
        old, new = (Release(each, tmp_path / "events.lock") for each in (root, changed))
        assert compare_events(old.contract, old.contract) == [], source(root)
        for writer, reader in ((old, new), (new, old)):
            is_break, difference = disagreement(writer, reader, changes, chance)
            verdicts[changes[0], is_break] += 1
            wrong += [f"Seed {seed}: {difference}"] * bool(difference)
        for release in (old, new):
            del sys.modules[release.module.__name__]
    if wrong:
        shortest = "\n\n".join(sorted(wrong, key=len)[:8])
        pytest.fail(f"{len(wrong)} judgements are wrong. The shortest:\n{shortest}", pytrace=False)
    # Every kind of change has been seen both to break a reader and to be safe.
    assert {*verdicts} == {(each.__name__, b) for each in CHANGES for b in (True, False)}


def test_a_break_is_predicted_if_and_only_if_it_happens(configure, tmp_path):
    run(range(200), configure, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_same_over_many_more_classes(configure, tmp_path):
    count = int(os.environ.get("EVENTBUS_CONTRACT_SEEDS", "3000"))
    run(range(200, 200 + count), configure, tmp_path)
