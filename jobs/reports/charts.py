"""Small SVG charts. All text passes through `Markup.format`, which escapes it."""

import math
from collections.abc import Callable, Iterable, Sequence

from markupsafe import Markup

from shardscore.text import printable

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#0891b2", "#db2777", "#475569")
BAD, GREY = "#dc2626", "#94a3b8"

Point = tuple[float, float]
_WIDTH = 400
_HEIGHT = 260
_TOP = 10
_RIGHT = 16
_BOTTOM = 40


class Axis:
    def __init__(
        self,
        title: str,
        values: Iterable[float],
        *,
        show: Callable[[float], str] = "{:g}".format,
        ticks: Sequence[float] | None = None,
    ) -> None:
        numbers = list(values)
        low = min(numbers)
        high = max(numbers)
        margin = (high - low) * 0.05 or abs(low) * 0.05 or 0.05
        self.title = title
        self.show = show
        self.low = low - margin
        self.high = high + margin
        self.ticks = self._round_ticks() if ticks is None else ticks

    def _round_ticks(self) -> list[float]:
        rough = max((self.high - self.low) / 6, 1e-300)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * size for size in (1, 2, 5, 10, 20) if power * size >= rough)
        first = math.ceil(self.low / step)
        last = math.floor(self.high / step)
        return [index * step for index in range(first, min(last, first + 9) + 1)]

    def share(self, value: float) -> float:
        return (value - self.low) / ((self.high - self.low) or 1)


def percent_axis(title: str, shares: Iterable[float]) -> Axis:
    def show(share: float) -> str:
        return f"{100 * share:.4g}%" if -1e-9 <= share <= 1 + 1e-9 else ""

    return Axis(title, shares, show=show)


class Chart:
    def __init__(self, title: str, x: Axis, y: Axis, *, left: int = 58) -> None:
        self.title = title
        self._x = x
        self._y = y
        self._left = left
        self._marks: list[Markup] = []
        self.legend: dict[str, str] = {}
        for tick in x.ticks:
            self.line([(tick, y.low), (tick, y.high)], "#e5e7eb", width=1)
            self._text(self._place((tick, 0))[0], _HEIGHT - 25, x.show(tick), "middle")
        for tick in y.ticks:
            self.line([(x.low, tick), (x.high, tick)], "#e5e7eb", width=1)
            self._text(left - 5, self._place((0, tick))[1] + 4, y.show(tick), "end")
        self._text((left + _WIDTH - _RIGHT) / 2, _HEIGHT - 5, x.title, "middle")
        turned = '<text transform="translate(11 {}) rotate(-90)" text-anchor="middle">{}</text>'
        self._add(turned, (_TOP + _HEIGHT - _BOTTOM) / 2, printable(y.title, 32))

    def _add(self, template: str, *values: object) -> None:
        self._marks.append(Markup(template).format(*values))

    def _text(self, x: float, y: float, text: str, anchor: str) -> None:
        self._add(
            '<text x="{}" y="{}" text-anchor="{}">{}</text>', x, y, anchor, printable(text, 40)
        )

    def _place(self, point: Point) -> Point:
        x = self._left + self._x.share(point[0]) * (_WIDTH - self._left - _RIGHT)
        y = _HEIGHT - _BOTTOM - self._y.share(point[1]) * (_HEIGHT - _TOP - _BOTTOM)
        return round(x, 1), round(y, 1)

    def colour(self, name: str) -> str:
        """The colour of a series, which this enters in the legend."""
        return self.legend.setdefault(name, COLOURS[len(self.legend) % len(COLOURS)])

    def line(
        self, points: Iterable[Point], colour: str, width: float = 2, opacity: float = 1
    ) -> None:
        path = " ".join("{},{}".format(*self._place(point)) for point in points)
        template = '<polyline points="{}" fill="none" stroke="{}" stroke-width="{}" opacity="{}"/>'
        self._add(template, path, colour, width, opacity)

    def dot(
        self,
        point: Point,
        colour: str,
        radius: float = 3,
        *,
        ring: str = "none",
        opacity: float = 1,
    ) -> None:
        template = (
            '<circle cx="{}" cy="{}" r="{}" fill="{}" stroke="{}" stroke-width="1.5" opacity="{}"/>'
        )
        self._add(template, *self._place(point), radius, colour, ring, opacity)

    def series(self, name: str, points: Sequence[Point]) -> None:
        self.line(points, self.colour(name))
        for point in points if len(points) <= 40 else ():
            self.dot(point, self.colour(name))

    def __html__(self) -> Markup:
        frame = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>')
        return frame.format(_WIDTH, _HEIGHT, self.title, Markup().join(self._marks))


def whole_axis(title: str, values: Iterable[float]) -> Axis:
    return Axis(title, values, show=lambda value: f"{value:g}" if value % 1 == 0 else "")
