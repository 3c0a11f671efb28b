"""What a jitted function has done, and why."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from tensorbackend.program.sites import user_site


@dataclass(frozen=True, eq=False)
class Stats(Mapping[str, int]):
    """The counts, as attributes and by name."""

    traces: int
    compiles: int
    fallbacks: int

    def __getitem__(self, name: str) -> int:
        return asdict(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(asdict(self))

    def __len__(self) -> int:
        return len(asdict(self))


class Report:
    def __init__(self, name: str) -> None:
        self.name = name
        self.traces = self._compiles = self._fallbacks = 0
        self._notes: dict[str, None] = {}
        self._events: deque[str] = deque(maxlen=100)

    def traced(self, reason: str) -> None:
        self.traces += 1
        self._events.append(f"trace {self.traces}: {reason}")

    def built(self) -> None:
        self._compiles += 1

    def calls_outside(self, name: str) -> None:
        """Told of each outside call as it is traced."""
        self.note(f"outside call: {name}")

    def note(self, text: str) -> None:
        site = user_site()
        self._notes[text + (f"\n  at {site}" if site and "\n  at " not in text else "")] = None

    def rests(self) -> None:
        event = (
            "runs as it is for a while: choosing among its traces, or its outside calls, cost more than kernels save"
        )
        if event not in self._events:
            self._events.append(event)

    def fell_back(self, reason: str | None = None) -> None:
        """Count a call that runs the function itself."""
        self._fallbacks += 1
        if reason is not None and (event := f"fallback: {reason}") not in self._events:
            self._events.append(event)

    def stats(self) -> Stats:
        return Stats(self.traces, self._compiles, self._fallbacks)

    def explain(self) -> str:
        traces, kernels, fallbacks = map(_counted, self.stats().values(), ("trace", "kernel", "fallback"))
        counts = f"{self.name}: {traces}, {kernels} built, {fallbacks}"
        return "\n".join([counts, *self._events, *self._notes])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
