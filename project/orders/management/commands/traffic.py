import contextlib
import random
import sched
import uuid
from decimal import Decimal
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from project.checkout.models import TIME_TO_PAY
from project.orders import checkout
from project.orders.models import Order

PRICES = {"teapot": Decimal("24.50"), "kettle": Decimal("39.00"), "mug": Decimal("8.25")}
SHARE_PAID = 0.9
SHARE_PAID_LATE = 0.3
"""Of the others."""
SHARE_OF_ACME = 0.8
SECONDS_BETWEEN_SLOW_ORDERS = 120


class Command(BaseCommand):
    help = "Place and pay two tenants' orders until Ctrl-C. One is broken, and a few are slow."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--rate", type=float, default=4, help="orders a second (default: 4)")

    def handle(self, *args: Any, rate: float, **options: Any) -> None:
        if not rate > 0:
            raise CommandError("--rate must be above zero.")
        self.agenda = sched.scheduler()
        self.agenda.enter(0, 0, self.ordinary_order, (rate,))
        self.agenda.enter(1, 0, self.slow_order)
        self.agenda.enter(2, 0, self.broken_order)
        self.agenda.enter(3, 0, self.stray_payment)
        with contextlib.suppress(KeyboardInterrupt):
            self.agenda.run()

    def ordinary_order(self, rate: float) -> None:
        order = place("o", random.choice(["DE", "FR", "GB"]), quantity=random.randint(1, 3))
        if random.random() < SHARE_PAID:
            self.agenda.enter(random.uniform(0.5, 3), 0, checkout.pay, (order,))
        elif random.random() < SHARE_PAID_LATE:
            self.agenda.enter(TIME_TO_PAY.total_seconds() + 5, 0, checkout.pay, (order,))
        self.agenda.enter(random.expovariate(rate), 0, self.ordinary_order, (rate,))

    def slow_order(self) -> None:
        order = place("slow", "DE", quantity=2000)
        checkout.pay(order)
        self.stdout.write(f"{order} is huge: its invoice takes 100 s to render.")
        self.agenda.enter(SECONDS_BETWEEN_SLOW_ORDERS, 0, self.slow_order)

    def broken_order(self) -> None:
        order = place("broken", "IS", quantity=1)
        checkout.pay(order)
        self.stdout.write(f"{order} goes to Iceland: billing needs a tax rate for IS.")

    def stray_payment(self) -> None:
        order = Order(id=f"stray-{uuid.uuid4().hex[:10]}", tenant=Order.Tenant.ACME)
        checkout.pay(order)
        self.stdout.write(f"{order} is paid, but was never placed: the checkout keeps its payment.")


def place(kind: str, country: str, quantity: int) -> Order:
    product = random.choice(list(PRICES))
    order = Order(
        id=f"{kind}-{uuid.uuid4().hex[:10]}",
        tenant=Order.Tenant.ACME if random.random() < SHARE_OF_ACME else Order.Tenant.BIJOU,
        email=f"customer{random.randrange(1000)}@example.com",
        country=country,
        product=product,
        quantity=quantity,
        total=PRICES[product] * quantity,
    )
    checkout.place(order)
    return order
