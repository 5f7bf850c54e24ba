"""Rerun and rebuild. A GET previews, and the POST carries that preview, signed."""

from typing import Any

import msgspec
from django import forms
from django.contrib import messages
from django.core import signing
from django.http import HttpRequest, HttpResponse

from eventbus.admin import pages
from eventbus.admin.pages import page, redirect, subscriber_or_404, url
from eventbus.brokers.base import BrokerError
from eventbus.consumer.config import SubscriberConfig
from eventbus.operations.actions import rebuilds, reruns
from eventbus.operations.actions.rebuilds import RebuildPreview
from eventbus.operations.actions.reruns import PastEvent, RerunTarget
from eventbus.operations.health.subscribers import OperationRefused

_PREVIEW_LASTS = 600
_READ_FOR = 10.0
_MOST_SHOWN = 100
_EXPIRED = "That preview has expired, so nothing was done. Make another."


class _RerunForm(forms.Form):
    key = forms.CharField(max_length=2000, strip=False)

    def __init__(self, config: SubscriberConfig, data: Any, **more: Any) -> None:
        super().__init__(data, **more)
        names = dict.fromkeys(each.name for each in config.handlers if each.saga is None)
        self.fields["handler"] = forms.ChoiceField(choices=[(name, name) for name in names])


def rerun(request: HttpRequest, name: str) -> HttpResponse:
    config = subscriber_or_404(name)
    if request.method == "POST":
        return _rerun(request, config)
    is_complete = "handler" in request.GET and "key" in request.GET
    form = _RerunForm(config, request.GET if is_complete else None, initial=request.GET.dict())
    context: dict[str, Any] = {"config": config, "form": form}
    if form.is_valid():
        target = RerunTarget(config, form.cleaned_data["handler"], form.cleaned_data["key"])
        try:
            found = reruns.preview(target, _READ_FOR)
        except (BrokerError, OperationRefused) as error:
            form.add_error(None, str(error))
        else:
            signed = target.handler, target.key, found.events, found.last_logged
            context |= {"target": target, "preview": found, "token": _sign(signed, "rerun", config)}
            context["events"] = found.events[-_MOST_SHOWN:]
    return page(request, "rerun", f"Rerun a handler of {name}", **context)


def cancel_rerun(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    asked = request.GET.get("handler", ""), request.GET.get("key", "")
    target = RerunTarget(config, *asked)
    if request.method != "POST":
        text = f"{target.handler} will not run again for {target.key}."
        return pages.confirm(request, "Drop the waiting rerun?", text, "Drop the rerun", name, back)
    if not reruns.cancel(target, pages.log_of(request, config.connection)):
        return redirect(request, back, "That rerun was not waiting any more.", messages.WARNING)
    pages.log_in_admin(request, "Cancelled a rerun", subscriber=name)
    return redirect(request, back, "The rerun is dropped.")


def rebuild(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    try:
        if request.method != "POST":
            found = rebuilds.preview(config)
            context = {"config": config, "preview": found, "token": _sign(found, "rebuild", config)}
            context["partitions"] = found.partitions[:_MOST_SHOWN]
            return page(request, "rebuild", f"Rebuild {name}?", **context)
        found = _unsign(request, RebuildPreview, "rebuild", config)
        outcome = rebuilds.rebuild(config, found, pages.log_of(request, config.connection))
    except (BrokerError, OperationRefused) as error:
        return redirect(request, back, str(error), messages.ERROR)
    pages.log_in_admin(request, f"Rebuilt {name}", subscriber=name)
    return redirect(request, back, outcome)


def cancel_rebuild(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    if request.method != "POST":
        text = "Partitions that have not moved yet will stay where they are. The rest go on."
        title = f"Drop the rebuild of {name}?"
        return pages.confirm(request, title, text, "Drop the rebuild", name, back)
    if not rebuilds.cancel(config, pages.log_of(request, config.connection)):
        return redirect(request, back, "No rebuild was waiting any more.", messages.WARNING)
    pages.log_in_admin(request, f"Cancelled the rebuild of {name}", subscriber=name)
    return redirect(request, back, "The rebuild is dropped.")


def _rerun(request: HttpRequest, config: SubscriberConfig) -> HttpResponse:
    try:
        kind = tuple[str, str, list[PastEvent], int]
        handler, key, events, last_logged = _unsign(request, kind, "rerun", config)
        target, log = RerunTarget(config, handler, key), pages.log_of(request, config.connection)
        outcome = reruns.rerun(target, events, last_logged, log)
    except OperationRefused as refusal:
        return redirect(request, request.get_full_path(), str(refusal), messages.ERROR)
    pages.log_in_admin(request, target.summary, subscriber=config.name)
    return redirect(request, url(request, "subscriber", config.name), outcome)


def _sign(preview: object, action: str, config: SubscriberConfig) -> str:
    salt = f"eventbus.{action}:{config.group}"
    return signing.dumps(msgspec.to_builtins(preview), salt=salt, compress=True)


def _unsign(request: HttpRequest, kind: Any, action: str, config: SubscriberConfig) -> Any:
    salt, token = f"eventbus.{action}:{config.group}", request.POST.get("preview", "")
    try:
        return msgspec.convert(signing.loads(token, salt=salt, max_age=_PREVIEW_LASTS), kind)
    except (signing.BadSignature, msgspec.ValidationError):
        raise OperationRefused(_EXPIRED) from None
