from django.contrib import admin

from eventbus.admin import timeline_link
from project.orders.models import Order


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = [
        "id",
        "status",
        "product",
        "quantity",
        "total",
        "country",
        "placed_at",
        "events",
    ]
    list_filter = ["status"]
    search_fields = ["id"]
    ordering = ["-placed_at"]
    readonly_fields = ["events"]

    def events(self, order: Order) -> str:
        # With "order" for None, it would leave out the payment, which is an aggregate of its own.
        return timeline_link(None, order.pk)
