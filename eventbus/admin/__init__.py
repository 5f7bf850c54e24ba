"""The operations console in Django's admin. `_ROUTES` leads to each view.

The views only parse requests and render templates. `eventbus.operations` does the work.
"""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_http_methods

from eventbus.admin import (
    action_log,
    controls,
    dead_letters,
    events,
    outbox,
    overview,
    pending_schedules,
    repairs,
    sagas,
    subscriber,
    timeline,
)
from eventbus.admin.pages import OPERATE, PAYLOADS, VIEW, url
from eventbus.admin.timeline_links import timeline_link, timeline_url
from eventbus.models import Console

__all__ = ["register", "timeline_link", "timeline_url"]

View = Callable[..., HttpResponse]


def _from_log(request: HttpRequest, name: str) -> HttpResponse:
    """Redirects the link in the admin's list of recent actions to the subscriber's page."""
    return HttpResponseRedirect(url(request, "subscriber", unquote(name)))


_ROUTES: list[tuple[str, str, View, str]] = [
    ("", "changelist", overview.overview, VIEW),
    ("subscribers/<name>/", "subscriber", subscriber.subscriber, VIEW),
    ("subscribers/<name>/change/", "change", _from_log, VIEW),
    ("subscribers/<name>/pause/", "pause", controls.pause, OPERATE),
    ("subscribers/<name>/resume/", "resume", controls.resume, OPERATE),
    ("subscribers/<name>/seek/", "seek", controls.seek, OPERATE),
    ("subscribers/<name>/seek/cancel/", "cancel_seek", controls.cancel_seek, OPERATE),
    ("subscribers/<name>/rerun/", "rerun", repairs.rerun, OPERATE),
    ("subscribers/<name>/rerun/cancel/", "cancel_rerun", repairs.cancel_rerun, OPERATE),
    ("subscribers/<name>/rebuild/", "rebuild", repairs.rebuild, OPERATE),
    ("subscribers/<name>/rebuild/cancel/", "cancel_rebuild", repairs.cancel_rebuild, OPERATE),
    ("dead-letters/", "dead_letters", dead_letters.listing, VIEW),
    ("dead-letters/<int:pk>/", "dead_letter", dead_letters.detail, VIEW),
    ("dead-letters/<int:pk>/edit/", "edit", dead_letters.edit, OPERATE),
    ("dead-letters/replay/", "replay", dead_letters.replay, OPERATE),
    ("dead-letters/discard/", "discard", dead_letters.discard, OPERATE),
    ("events/", "events", events.events, PAYLOADS),
    ("outbox/", "outbox", outbox.outbox, VIEW),
    ("outbox/retry/", "outbox_retry", outbox.retry, OPERATE),
    ("outbox/discard/", "outbox_discard", outbox.discard, OPERATE),
    ("schedules/", "schedules", overview.schedules, VIEW),
    ("schedules/pending/", "pending_schedules", pending_schedules.listing, VIEW),
    ("schedules/cancel/", "cancel_schedule", pending_schedules.cancel, OPERATE),
    ("timeline/", "timeline", timeline.story, VIEW),
    ("timeline/payload/", "payload", timeline.payload, PAYLOADS),
    ("sagas/", "sagas", sagas.overview, VIEW),
    ("sagas/<name>/", "saga", sagas.instances, VIEW),
    ("sagas/<name>/instance/", "saga_instance", sagas.instance, VIEW),
    ("sagas/<name>/early/", "saga_kept", sagas.kept, VIEW),
    ("sagas/<name>/early/retry/", "saga_retry", sagas.retry, OPERATE),
    ("sagas/<name>/early/discard/", "saga_discard", sagas.discard, OPERATE),
    ("log/", "log", action_log.listing, VIEW),
    ("log/<int:pk>/", "log_entry", action_log.entry, VIEW),
    ("log/<int:pk>/restore/", "restore", action_log.restore, OPERATE),
    ("log/events/<int:pk>/", "log_event", action_log.event, PAYLOADS),
]
"""Each has a path, a URL name, a view and the permission that it needs."""


class ConsoleAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Serves `_ROUTES` in place of a model's usual pages, so no row can be edited here."""

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": request.user.has_perm(VIEW)}

    def get_urls(self) -> list[URLPattern]:
        return [
            path(route, self._guarded(view, permission), name=f"eventbus_console_{name}")
            for route, name, view, permission in _ROUTES
        ]

    def _guarded(self, view: View, permission: str) -> View:
        methods = ["GET", "HEAD", "POST"] if permission == OPERATE else ["GET", "HEAD"]

        @require_http_methods(methods)
        def guarded(request: HttpRequest, **arguments: Any) -> HttpResponse:
            if not request.user.has_perms([VIEW, permission]):
                raise PermissionDenied
            request.current_app = self.admin_site.name
            response = view(request, **arguments)
            if isinstance(response, TemplateResponse):
                own = response.context_data or {}
                response.context_data = self.admin_site.each_context(request) | own
            return response

        # No transaction stays open while a page waits for the broker.
        return transaction.non_atomic_requests(self.admin_site.admin_view(guarded))


def register(site: admin.AdminSite) -> None:
    """Adds the console to an admin site. The default site has it already.

    Args:
        site: An `AdminSite` of your own.
    """
    if not site.is_registered(Console):
        site.register(Console, ConsoleAdmin)


register(admin.site)
