from django.contrib import admin

from project.orders.models import Order

admin.site.register(
    Order,
    list_display=["id", "tenant", "status", "product", "quantity", "total", "country", "placed_at"],
    list_filter=["tenant", "status"],
    search_fields=["id"],
    ordering=["-placed_at"],
)
