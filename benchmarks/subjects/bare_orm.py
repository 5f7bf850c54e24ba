"""A plain Django loop: one insert in one transaction, with no broker."""

import itertools

import django
from django.db import transaction

from benchmarks.subjects.work import made_up, noop


def main() -> None:
    django.setup()
    from benchmarks.subjects.django_site.models import Invoice

    for event in map(made_up, itertools.count()):
        with transaction.atomic():
            Invoice.objects.create(order_id=event.order_id, total=event.total)
        noop(event)


main()
