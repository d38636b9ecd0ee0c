"""The stretches of time that a page can be about, cut into the columns of its charts."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

PeriodName = Literal["1h", "24h", "7d", "30d", "90d"]
Unit = Literal["minute", "hour", "day"]

_STEPS = {"minute": timedelta(minutes=1), "hour": timedelta(hours=1), "day": timedelta(days=1)}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Period:
    label: str
    unit: Unit
    length: int
    """In units."""
    ticks_every: int
    tick_format: str

    @property
    def step(self) -> timedelta:
        return _STEPS[self.unit]

    def since(self) -> datetime:
        return datetime.now(UTC).replace(microsecond=0) - self.length * self.step

    def starts(self, since: datetime) -> list[datetime]:
        """When each unit began, oldest first. The period has part of the first and last."""
        first = since - (since - _EPOCH) % self.step
        return [first + later * self.step for later in range(self.length + 1)]

    def has_tick(self, start: datetime) -> bool:
        return (start - _EPOCH) // self.step % self.ticks_every == 0

    def name(self, start: datetime) -> str:
        return f"{start:%d %b}" if self.unit == "day" else f"{start:%d %b %H:%M}"


PERIODS: dict[PeriodName, Period] = {
    "1h": Period("60 minutes", "minute", 60, 15, "%H:%M"),
    "24h": Period("24 hours", "hour", 24, 6, "%H:%M"),
    "7d": Period("7 days", "hour", 168, 48, "%d %b"),
    "30d": Period("30 days", "day", 30, 7, "%d %b"),
    "90d": Period("90 days", "day", 90, 21, "%d %b"),
}
