"""Paces a handler's events, by one process's clock or by turns booked in the database."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from random import Random

from eventbus.core.commands import Booking, BookRate
from eventbus.core.timers import Timers
from eventbus.core.work import HandlerPolicy, Tenant

_SLACK = 0.02
"""Seconds of a rate's allowance that may be spent at once, to make up for a late timer."""
_KEYS_KEPT = 1000

_BOOKING_SECONDS = 0.5
_SMALLEST_FULL_BOOKING = 10
_BOOK_AHEAD = 0.1
"""The next booking is made when this many seconds' events are left."""
_LATE_USE = 1.0
"""Seconds after its end for which a booking holds, for a process whose workers were busy."""
_HORIZON = 10.0
"""Nothing is booked further ahead, so that a process that dies takes little with it."""


class RateLimiter:
    """Spaces the events of each key evenly. It forgets a key that may go at once."""

    def __init__(self, policy: HandlerPolicy, timers: Timers) -> None:
        assert policy.rate is not None
        self._rate = policy.rate
        self._burst = max(1, int(policy.rate * (1 if policy.batch else _SLACK)))
        self._timers = timers
        self._allows_at: dict[Hashable, float] = {}
        self._most_keys = _KEYS_KEPT

    def allows_at(self, key: Hashable) -> float:
        return self._allows_at.get(key, -math.inf)

    def allowance(self, key: Hashable) -> int:
        """How many events one run may have, once `allows_at` has come."""
        return self._burst

    def spend(self, key: Hashable, events: int) -> None:
        now = self._timers.now
        start = max(self._allows_at.get(key, now), now - _SLACK)
        self._allows_at[key] = start + events / self._rate
        if len(self._allows_at) > self._most_keys:
            self._allows_at = {k: at for k, at in self._allows_at.items() if at > now - _SLACK}
            self._most_keys = 2 * len(self._allows_at) + _KEYS_KEPT


@dataclass(slots=True)
class _Permits:
    """One booking, by this process's clock."""

    starts_at: float
    expires_at: float
    booked: int
    left: int


@dataclass(slots=True)
class _Account:
    """One key's bookings, and its use since the last was asked for."""

    permits: deque[_Permits] = field(default_factory=deque)
    may_ask_at: float = -math.inf
    """Infinite while an answer is awaited."""
    asked_at: float = -math.inf
    used: int = 0


class SharedRateLimiter(RateLimiter):
    """Runs events only in stretches of time that this process has booked for itself.

    Bookings of one key never overlap, so all processes together keep to the rate. Nobody has to
    notice a death: a process that books no more leaves the whole rate to the others.
    """

    def __init__(self, policy: HandlerPolicy, timers: Timers) -> None:
        super().__init__(policy, timers)
        self._handler = policy.name
        self._accounts: dict[Hashable, _Account] = {}
        self._most_accounts = _KEYS_KEPT
        self._wanted: dict[Tenant, int] = {}
        self._full_booking = max(self._burst, full_booking(self._rate))

    def book_if_needed(self, key: Tenant, count_waiting: Callable[[int], int]) -> None:
        """Call it when the key has events waiting. `count_waiting` counts them, up to a limit."""
        now = self._timers.now
        if (account := self._accounts.get(key)) is None:
            self._forget_idle_accounts()
            account = self._accounts[key] = _Account()
        while account.permits and account.permits[0].expires_at <= now:
            account.permits.popleft()
        if account.may_ask_at > now or not self._is_running_out(account):
            return
        # A trickle books for the events to come too, or each of them would cost a query.
        expected = account.used * _BOOKING_SECONDS / max(now - account.asked_at, _BOOK_AHEAD)
        wanted = max(1, count_waiting(self._full_booking), round(expected))
        self._wanted[key] = min(wanted, self._full_booking)
        account.may_ask_at, account.asked_at, account.used = math.inf, now, 0

    def take_request(self) -> BookRate | None:
        """All that `book_if_needed` has asked for since the last call."""
        wanted, self._wanted = self._wanted, {}
        return BookRate(self._handler, self._rate, wanted) if wanted else None

    def booked(self, key: Tenant, booking: Booking, random: Random) -> None:
        account, starts_at = self._accounts[key], self._timers.now + booking.wait
        if booking.events:
            expires_at = starts_at + booking.events / self._rate + _LATE_USE
            account.permits.append(_Permits(starts_at, expires_at, booking.events, booking.events))
            account.may_ask_at = -math.inf
        else:
            # At a random time, or the process that is nearest to the database would always win.
            account.may_ask_at = starts_at + random.uniform(0, _HORIZON / 2)

    def allows_at(self, key: Hashable) -> float:
        account = self._accounts[key]
        if not account.permits:
            return account.may_ask_at
        return max(account.permits[0].starts_at, super().allows_at(key))

    def allowance(self, key: Hashable) -> int:
        return min(self._burst, self._accounts[key].permits[0].left)

    def spend(self, key: Hashable, events: int) -> None:
        super().spend(key, events)
        account = self._accounts[key]
        account.used += events
        account.permits[0].left -= events
        if not account.permits[0].left:
            account.permits.popleft()

    def _is_running_out(self, account: _Account) -> bool:
        if len(account.permits) != 1:
            return not account.permits
        last = account.permits[0]
        return last.left <= min(self._rate * _BOOK_AHEAD, last.booked // 4)

    def _forget_idle_accounts(self) -> None:
        if len(self._accounts) < self._most_accounts:
            return
        now = self._timers.now
        self._accounts = {
            key: account
            for key, account in self._accounts.items()
            if account.may_ask_at > now or any(each.expires_at > now for each in account.permits)
        }
        self._most_accounts = 2 * len(self._accounts) + _KEYS_KEPT


def full_booking(rate: float) -> int:
    """What a process with a backlog books at a time: half a second's events, or more if few."""
    return math.ceil(min(rate, max(rate * _BOOKING_SECONDS, _SMALLEST_FULL_BOOKING)))


def book(rate: float, events: int, booked_for: float) -> tuple[Booking, float]:
    """The database's side. Given for how many seconds from now the rate is booked, it returns the
    answer, and for how long the rate is booked then.
    """
    # Anything further was booked under a lower rate, or before the clock was set back.
    booked_for = min(max(0.0, booked_for), _HORIZON + math.ceil(rate) / rate)
    if booked_for > _HORIZON:
        return Booking(booked_for - _HORIZON, 0), booked_for
    return Booking(booked_for, events), booked_for + events / rate
