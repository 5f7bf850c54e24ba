"""Makes one running subscriber obey its pauses, seeks and repairs."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from eventbus.consumer.service import SubscriberService
from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.operations.reporting.controls import SubscriberControls, delete_seek, target_name
from eventbus.operations.reporting.repairs import RepairApplier

logger = logging.getLogger("eventbus")


class ControlApplier:
    """A partition runs only when the controls are known, and neither pause it nor move it.

    Make it before the service runs. `obey` is for the monitor's thread.
    """

    def __init__(self, service: SubscriberService, changed: Callable[[], None]) -> None:
        self._service = service
        self._changed = changed
        self._controls: SubscriberControls | None = None
        self._seeking: dict[Partition, tuple[Control, Future[None]]] = {}
        """The loop's thread adds to it, and the monitor's removes."""
        self._sought: dict[Partition, int] = {}
        """The last seek carried out, by its id, so that none is carried out twice."""
        self._repairs = RepairApplier(service, lambda: service.loop.post(self._review_all))
        service.loop.on_assigned.append(self._assigned)
        service.is_paused = self._is_paused

    @property
    def is_settled(self) -> bool:
        if (controls := self._controls) is None or not self._repairs.is_settled:
            return False
        return not any(partition in self._service.loop.epochs for partition in controls.seeks)

    def obey(self, controls: SubscriberControls) -> None:
        for partition, (seek, result) in list(self._seeking.items()):
            if result.done():
                self._conclude(partition, seek, result)
        self._repairs.obey(controls.repairs)
        before, self._controls = self._controls, controls
        if before != controls or controls.seeks:
            self._service.loop.post(self._review_all)
        if before != controls:
            self._announce(before or SubscriberControls(), controls)
            self._changed()

    def _conclude(self, partition: Partition, seek: Control, result: Future[None]) -> None:
        name = self._service.name
        if error := result.exception():
            logger.warning("%s could not seek %s yet: %s", name, partition, error)
        else:
            self._sought[partition] = seek.pk
            delete_seek(seek, self._service.config.connection.database)
            logger.info("%s has moved %s to offset %s.", name, partition, seek.offset)
        del self._seeking[partition]

    def _announce(self, before: SubscriberControls, after: SubscriberControls) -> None:
        name = self._service.name
        for partition in after.pauses.keys() - before.pauses.keys():
            text = "%s is paused, and handles nothing until `manage.py eventbus resume %s`."
            logger.warning(text, target_name(name, partition), name)
        for partition in before.pauses.keys() - after.pauses.keys():
            logger.info("%s is resumed.", target_name(name, partition))

    def _is_paused(self, partition: Partition) -> bool:
        return self._controls is not None and self._controls.pause_of(partition) is not None

    # On the loop's thread

    def _assigned(self, partition: Partition) -> None:
        self._review(partition)
        self._changed()

    def _review_all(self) -> None:
        for partition in self._service.loop.epochs:
            self._review(partition)

    def _review(self, partition: Partition) -> None:
        loop, controls = self._service.loop, self._controls
        # In this order: a seek leaves `_seeking` only after it has entered `_sought`.
        is_seeking = partition in self._seeking
        seek = controls and controls.seeks.get(partition)
        if seek and seek.pk <= self._sought.get(partition, 0):
            seek = None
        is_moving = bool(seek) or self._repairs.suspends(partition)
        loop.suspend(partition, controls is None or is_moving or self._is_paused(partition))
        if seek and not is_seeking:
            assert seek.offset is not None
            if result := loop.seek(partition, seek.offset, forward_only=seek.forward_only):
                self._seeking[partition] = seek, result
