"""Permissions and helpers that the console's views share."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.encoding import escape_uri_path

from eventbus.conf import Connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.models import AffectedEvent, Console
from eventbus.operations.action_log import ActionLog, Via
from eventbus.operations.health.subscribers import OperationRefused, subscriber_named

VIEW = "eventbus.view_console"
PAYLOADS = "eventbus.view_payloads"
OPERATE = "eventbus.operate"
BROKER_TIMEOUT = 1.5
"""Short, so that a page that falls back on stored figures still loads in three seconds."""
BIGGEST_NUMBER = 2**63 - 1

_TABS = [
    ("Overview", "changelist", VIEW),
    ("Timeline", "timeline", VIEW),
    ("Dead letters", "dead_letters", VIEW),
    ("Events", "events", PAYLOADS),
    ("Sagas", "sagas", VIEW),
    ("Outbox", "outbox", VIEW),
    ("Schedules", "schedules", VIEW),
    ("Log", "log", VIEW),
]
"""Each has a label, a URL name and a permission. A page is in the tab whose path begins its own."""


def page(request: HttpRequest, template: str, title: str, **context: Any) -> TemplateResponse:
    """Renders a page. The script's refresh gets only the live part, which consumes no messages."""
    is_refresh = "X-Eventbus-Refresh" in request.headers
    context |= {
        "title": title,
        "frame": "eventbus/refresh.html" if is_refresh else "eventbus/base.html",
        "tabs": _tabs(request),
        "may_operate": request.user.has_perm(OPERATE),
        "may_read_payloads": request.user.has_perm(PAYLOADS),
    }
    return TemplateResponse(request, f"eventbus/{template}.html", context)


def _tabs(request: HttpRequest) -> list[tuple[str, str, bool]]:
    addresses = {
        label: url(request, name) for label, name, needed in _TABS if request.user.has_perm(needed)
    }
    around = [each for each in addresses.values() if escape_uri_path(request.path).startswith(each)]
    current = max(around, key=len, default=None)
    return [(label, address, address == current) for label, address in addresses.items()]


def confirm(
    request: HttpRequest, title: str, text: str, verb: str, parent: str, back: str, **context: Any
) -> TemplateResponse:
    """Asks before an action. `verb` is on the button, and `back` is the URL of `parent`."""
    context |= {"verb": verb, "text": text, "back": back, "parent": parent}
    return page(request, "confirm", title, **context)


def url(request: HttpRequest, name: str, *arguments: object) -> str:
    return reverse(
        f"admin:eventbus_console_{name}", args=arguments, current_app=request.current_app
    )


def redirect(
    request: HttpRequest, to: str, message: str, level: int = messages.SUCCESS
) -> HttpResponse:
    # The admin capitalises a message, which would change a name at its start.
    messages.add_message(request, level, f"\N{WORD JOINER}{message}")
    return HttpResponseRedirect(to)


def log_of(request: HttpRequest, connection: Connection) -> ActionLog:
    return ActionLog(connection, request.user.get_username(), Via.CONSOLE)


def log_action(
    request: HttpRequest,
    summary: str,
    details: str = "",
    subscriber: str = "",
    *,
    connection: Connection | None = None,
    events: Iterable[AffectedEvent] = (),
) -> None:
    """Writes to the action log of `connection`, by default the subscriber's, and to the admin's."""
    connection = connection or subscriber_named(subscriber).connection
    log_of(request, connection).record(summary, details, subscriber, events)
    log_in_admin(request, summary, details, subscriber)


def log_in_admin(
    request: HttpRequest, summary: str, details: str = "", subscriber: str = ""
) -> None:
    """For the admin's "Recent actions", after an action that writes to the action log itself."""
    LogEntry.objects.create(
        user_id=request.user.pk,  # type: ignore[misc]
        content_type=ContentType.objects.get_for_model(Console, for_concrete_model=False),
        object_id=subscriber or None,
        object_repr=summary[:200],
        action_flag=CHANGE,
        change_message=f"{summary}. {details}".strip(),
    )


def cleaned(form: forms.Form) -> dict[str, Any]:
    """Validates parameters that our own links supply, and answers 400 if they are wrong."""
    if not form.is_valid():
        raise BadRequest(form.errors.as_text())
    return form.cleaned_data


def subscriber_or_404(name: str) -> SubscriberConfig:
    try:
        return subscriber_named(name)
    except OperationRefused as refusal:
        raise Http404(str(refusal)) from None
