"""The operations console. Django's admin finds this package, and nothing else imports it."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from eventbus.models import Console
from eventbus.operations.lag import standings
from eventbus.operations.subscribers import known_plans


@admin.register(Console)
class ConsoleAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            return HttpResponse(status=403)
        context = self.admin_site.each_context(request) | {"title": "Lag", "rows": standings(known_plans(), 1.5)}
        return TemplateResponse(request, "eventbus/overview.html", context)
