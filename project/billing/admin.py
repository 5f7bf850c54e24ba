from django.contrib import admin

from project.billing.models import Invoice, TaxRate

admin.site.register(TaxRate, list_display=["country", "percent"])
admin.site.register(
    Invoice,
    list_display=["order_id", "status", "net", "tax", "document"],
    list_filter=["status"],
    search_fields=["order_id"],
)
