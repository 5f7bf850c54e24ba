"""The list of pending schedules, and the cancelling of one."""

from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from eventbus.admin.pages import cleaned, confirm, log_action, page, redirect, url
from eventbus.admin.paging import ROWS_A_PAGE, cursor_page
from eventbus.brokers.base import BrokerError
from eventbus.conf import aliases, get_connection
from eventbus.operations.actions import schedules
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.timeline.wording import moment
from eventbus.outbox.topics import schedule_topics
from eventbus.scheduler.pending import PendingSchedule, pending_schedules

_TIMEOUT = 2.2
_LONG_TIMEOUT = 20.0


class _ConnectionForm(forms.Form):
    connection = forms.ChoiceField(
        required=False, choices=lambda: [(alias, alias) for alias in aliases()]
    )

    def clean_connection(self) -> Any:
        return get_connection(self.cleaned_data["connection"] or aliases()[0])


class _ScheduleSearchForm(_ConnectionForm):
    skip = forms.IntegerField(required=False, min_value=0, max_value=2**31)
    longer = forms.BooleanField(required=False)


class _CancelScheduleForm(_ConnectionForm):
    topic = forms.CharField()
    id = forms.CharField(strip=False)
    event = forms.CharField(strip=False)
    """The event's id, so that a schedule which has been replaced since is not cancelled unseen."""


def listing(request: HttpRequest) -> HttpResponse:
    data, text = cleaned(_ScheduleSearchForm(request.GET)), request.GET.get("q", "").strip()
    connection, skip = data["connection"], data["skip"] or 0
    context = {"connection": connection, "aliases": aliases(), "q": text, "longer": data["longer"]}
    try:
        scan = pending_schedules(
            connection,
            _LONG_TIMEOUT if data["longer"] else _TIMEOUT,
            schedules.naming(text) if text else None,
            skip=skip,
            most=ROWS_A_PAGE,
        )
    except BrokerError as error:
        return page(request, "pending_schedules", "Pending", error=str(error), **context)
    end = skip + len(scan.schedules)
    summary = (
        f"{skip + 1:,} to {end:,} of {scan.total:,}, the soonest first. " if end > skip else ""
    )
    rows = [(each, moment(each.at.timestamp())) for each in scan.schedules]
    return page(
        request,
        "pending_schedules",
        "Pending",
        scan=scan,
        several_topics=len(schedule_topics(connection)) > 1,
        page=cursor_page(
            request,
            rows,
            "skip",
            end if end < scan.total else None,
            summary=f"{summary}Times are in {timezone.get_current_timezone_name()}.",
            labels=("Soonest", "Later"),
        ),
        **context,
    )


def cancel(request: HttpRequest) -> HttpResponse:
    data = cleaned(_CancelScheduleForm(request.GET))
    connection = data["connection"]
    back = f"{url(request, 'pending_schedules')}?{urlencode({'connection': connection.alias})}"
    try:
        found = schedules.with_id(connection, data["id"], data["topic"], _LONG_TIMEOUT)
    except (BrokerError, OperationRefused) as error:
        return redirect(request, back, f"Nothing was cancelled. {error}", messages.ERROR)
    schedule = next((each for each in found if each.event.id == data["event"]), None)
    if schedule is None:
        why = "has been replaced" if found else "has fired or been cancelled"
        text = f'Nothing was cancelled: the schedule "{data["id"]}" {why}.'
        return redirect(request, back, text, messages.WARNING)
    if request.method != "POST":
        return _confirm(request, schedule, back)
    is_sent = schedules.cancel(schedule)
    summary, details, events = schedules.log_entry(schedule)
    log_action(request, summary, details, connection=connection, events=events)
    level = messages.SUCCESS if is_sent else messages.INFO
    return redirect(request, back, schedules.cancellation_notice(schedule, is_sent), level)


def _confirm(request: HttpRequest, schedule: PendingSchedule, back: str) -> HttpResponse:
    event = schedule.event
    return confirm(
        request,
        f'Cancel the schedule "{schedule.id}"?',
        "Its event will never be published. This cannot be undone.",
        "Cancel the schedule",
        "Pending schedules",
        back,
        dismiss="Keep it",
        items=[(event.aggregate_id, event.type, f"due at {moment(schedule.at.timestamp())}")],
    )
