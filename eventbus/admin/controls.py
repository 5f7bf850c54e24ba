"""Pause, resume and seek. A GET asks for confirmation, and only a POST acts."""

from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.core import signing
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from eventbus.admin.pages import (
    cleaned,
    confirm,
    log_action,
    page,
    redirect,
    subscriber_or_404,
    url,
)
from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.operations.actions import controls
from eventbus.operations.actions.controls import PartitionMove
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.reporting.controls import target_name

_PREVIEW_LASTS = 600
_MOST_MOVES_SHOWN = 50
_SEEK_FIELDS = ("topic", "partition", "to", "time", "offset")


class _PartitionForm(forms.Form):
    topic = forms.CharField(required=False)
    partition = forms.IntegerField(
        required=False, min_value=0, max_value=controls.HIGHEST_PARTITION
    )


class _SeekForm(_PartitionForm):
    time = forms.DateTimeField(required=False, widget=forms.TextInput({"type": "datetime-local"}))
    offset = forms.IntegerField(required=False, min_value=0)

    def __init__(self, config: SubscriberConfig, request: HttpRequest) -> None:
        super().__init__(request.GET if "to" in request.GET else None, initial=request.GET.dict())
        self.by_time = broker_for(config.connection).capabilities.seek_by_time
        targets = ["earliest", "latest", "offset"]
        if self.by_time:
            targets.append("time")
        self.fields["to"] = forms.ChoiceField(choices=[(each, each) for each in targets])
        topics = [("", "All topics"), *((topic, topic) for topic in config.topics)]
        self.fields["topic"] = forms.ChoiceField(choices=topics, required=False)
        self.fields["partition"].widget.attrs["placeholder"] = "All"
        self.fields["offset"].widget.attrs["placeholder"] = "Of one partition"
        # The label beside each of these belongs to its radio button.
        for name in ("time", "offset"):
            self.fields[name].widget.attrs["aria-label"] = f"The {name} to move to"

    def clean(self) -> dict[str, Any]:
        data = self.cleaned_data
        data["target"] = to = data.get("to")
        if to in ("time", "offset") and to not in self.errors:
            if data[to] is None:
                raise forms.ValidationError(f"Give the {to} to move to.")
            data["target"] = data[to]
        return data


def pause(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    try:
        partition = _partition(request, config)
        what = target_name(name, partition)
        if request.method != "POST":
            text = (
                "What is running will finish, and nothing new will start. Events wait on the "
                "broker for as long as it keeps them. The pause lasts through restarts."
            )
            return confirm(request, f"Pause {what}?", text, "Pause", name, back)
        if not controls.pause(config, partition, request.user.get_username()):
            return redirect(request, back, f"{what} was paused already.", messages.WARNING)
    except OperationRefused as refusal:
        return redirect(request, back, str(refusal), messages.ERROR)
    log_action(request, f"Paused {what}", subscriber=name)
    return redirect(request, back, f"{what} is paused.")


def resume(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    try:
        partition = _partition(request, config)
        what = target_name(name, partition)
        if request.method != "POST":
            text = "It will go on from where it stopped, within seconds if a consumer is running."
            return confirm(request, f"Resume {what}?", text, "Resume", name, back)
        if not controls.resume(config, partition):
            return redirect(request, back, f"{what} was not paused.", messages.WARNING)
    except OperationRefused as refusal:
        return redirect(request, back, str(refusal), messages.ERROR)
    log_action(request, f"Resumed {what}", subscriber=name)
    return redirect(request, back, f"{what} is resumed.")


def seek(request: HttpRequest, name: str) -> HttpResponse:
    """A GET previews. The POST carries the preview's signed offsets, so it goes no further."""
    config = subscriber_or_404(name)
    if request.method == "POST":
        return _seek(request, config)
    form, moves = _SeekForm(config, request), []
    if form.is_valid():
        data = form.cleaned_data
        try:
            moves = controls.preview_seek(
                config, data["target"], data["topic"] or None, data["partition"]
            )
        except (BrokerError, OperationRefused) as error:
            form.add_error(None, str(error))
    rows = [(*move.partition, move.now, move.to, move.end, move.ahead) for move in moves]
    return page(
        request,
        "seek",
        f"Seek {name}",
        config=config,
        form=form,
        moves=moves[:_MOST_MOVES_SHOWN],
        unshown=max(0, len(moves) - _MOST_MOVES_SHOWN),
        effect=controls.effect_of(moves),
        seek_warning=controls.seek_warning(config, moves),
        skips=any(move.skips for move in moves),
        repeats=any(move.repeats for move in moves),
        token=signing.dumps(rows, salt=_salt(config), compress=True),
    )


def cancel_seek(request: HttpRequest, name: str) -> HttpResponse:
    config, back = subscriber_or_404(name), url(request, "subscriber", name)
    if request.method != "POST":
        text = "Partitions that have not moved yet will stay where they are."
        title = f"Drop the waiting seek of {name}?"
        return confirm(request, title, text, "Drop the seek", name, back)
    if not controls.cancel_seeks(config):
        return redirect(request, back, "No seek was waiting any more.", messages.WARNING)
    log_action(request, f"Dropped the waiting seek of {name}", subscriber=name)
    return redirect(request, back, "The seek is dropped.")


def _seek(request: HttpRequest, config: SubscriberConfig) -> HttpResponse:
    if "to" in request.POST:
        # Without the script, the form can be changed while an earlier preview is still shown.
        entered = {name: request.POST.get(name, "") for name in _SEEK_FIELDS}
        again = f"?{urlencode(entered)}"
        if "preview" in request.POST:
            return HttpResponseRedirect(again)
        if any(value != request.GET.get(name, "") for name, value in entered.items()):
            text = (
                "The form was changed after the preview, so nothing was moved. Here is a new one."
            )
            return redirect(request, again, text, messages.WARNING)
    try:
        token = request.POST.get("moves", "")
        rows = signing.loads(token, salt=_salt(config), max_age=_PREVIEW_LASTS)
    except signing.BadSignature:
        text = "That preview has expired, so nothing was moved. Make another."
        return redirect(request, request.get_full_path(), text, messages.ERROR)
    moves = [PartitionMove(Partition(topic, number), *offsets) for topic, number, *offsets in rows]
    try:
        outcome = controls.seek_as_previewed(config, moves, request.user.get_username())
    except (BrokerError, OperationRefused) as error:
        text = f"Nothing was moved. {error}"
        return redirect(request, request.get_full_path(), text, messages.ERROR)
    if outcome.details:
        log_action(request, f"Moved {config.name}", outcome.details, config.name)
    return redirect(request, url(request, "subscriber", config.name), outcome.message)


def _salt(config: SubscriberConfig) -> str:
    return f"eventbus.seek:{config.group}"


def _partition(request: HttpRequest, config: SubscriberConfig) -> Partition | None:
    data = cleaned(_PartitionForm(request.GET))
    if data["partition"] is None:
        return None
    return Partition(controls.topic_named(config, data["topic"] or None), data["partition"])
