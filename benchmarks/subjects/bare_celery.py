"""`.delay()` as fast as it goes, with no broker, order or tracking."""

import itertools

import django
import msgspec

from benchmarks.subjects.work import JOB, made_up


def main() -> None:
    django.setup()
    from benchmarks.subjects.django_site.handlers import untracked

    events = map(made_up, itertools.count())
    while True:
        untracked.delay(msgspec.to_builtins(list(itertools.islice(events, JOB.get("batch") or 1))))


main()
