"""Renders a synthetic person. Shape and pattern are shared by the modalities; color and intensity are independent."""

import colorsys
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

HEIGHT, WIDTH = 128, 64
_OVERSAMPLING = 2
_PARTS = ("skin", "hair", "top", "pattern", "bottom", "shoes", "bag")
_PATTERNS = ("plain", "hoops", "stripes", "band", "badge", "zip", "sash", "yoke")

Point = tuple[float, float]
Color = tuple[int, ...]


class Person(NamedTuple):
    """The appearance of one identity. Lengths are fractions of the body height."""

    shoulders: float
    waist: float
    limb_width: float
    hem: float
    sleeve: float
    legwear: str
    head: str
    pattern: str
    bag: str
    boots: bool
    colors: dict[str, Color]
    intensities: dict[str, Color]


def sample_person(rng: np.random.Generator) -> Person:
    """Samples an appearance from `rng`."""

    def sample_color(low: float, high: float) -> Color:
        return tuple(
            int(255 * value) for value in colorsys.hls_to_rgb(rng.random(), rng.uniform(low, high), rng.random())
        )

    def sample_contrasting_ranges() -> list[tuple[float, float]]:
        """Returns the ranges of the top and its pattern, in random order."""
        return [(0.1, 0.35), (0.6, 0.85)][:: rng.choice([1, -1])]

    lightness_ranges = dict(
        zip(_PARTS, [(0.5, 0.8), (0.05, 0.3), *sample_contrasting_ranges(), *[(0.05, 0.6)] * 3], strict=True)
    )
    intensity_ranges = dict(
        zip(_PARTS, [(0.9, 1.0), (0.45, 0.6), *sample_contrasting_ranges(), *[(0.35, 0.7)] * 3], strict=True)
    )
    colors = {part: sample_color(*bounds) for part, bounds in lightness_ranges.items()}
    colors["skin"] = tuple((np.array([255, 205, 170]) * rng.uniform(0.6, 1)).astype(int))
    return Person(
        shoulders=rng.uniform(0.085, 0.15),
        waist=rng.uniform(0.065, 0.135),
        limb_width=rng.uniform(0.05, 0.075),
        hem=rng.uniform(0.42, 0.62),
        sleeve=rng.choice([0.0, 0.45, 0.95]),
        legwear=rng.choice(["trousers", "shorts", "skirt", "gown"]),
        head=rng.choice(["bare", "short", "long", "hat"]),
        pattern=rng.choice(_PATTERNS),
        bag=rng.choice(["none", "backpack", "case", "satchel"]),
        boots=rng.random() < 0.5,
        colors=colors,
        intensities={part: (int(255 * rng.uniform(*bounds)),) * 3 for part, bounds in intensity_ranges.items()},
    )


def draw_person(person: Person, infrared: bool, rng: np.random.Generator) -> Image.Image:
    """Renders `person` with a random pose, scale, background and lighting, in mode L if `infrared` and else RGB."""
    image = _draw_background(infrared, rng)
    _Figure(image, person, person.intensities if infrared else person.colors, rng).draw()
    image = image.reduce(_OVERSAMPLING).filter(ImageFilter.BoxBlur(rng.uniform(0, 0.9 if infrared else 0.5)))
    pixels = np.asarray(image, np.float32)[:, :: rng.choice([1, -1]), : 1 if infrared else 3]
    slope = np.linspace(-1, 1, HEIGHT)[:, None, None] * rng.uniform(-0.15, 0.15)
    gain = rng.uniform(0.65, 1.15) * rng.uniform(0.9, 1.1, pixels.shape[2]) + slope
    exposed = pixels * gain + rng.uniform(2, 7) * rng.standard_normal((HEIGHT, WIDTH, 1), np.float32)
    return Image.fromarray(exposed.clip(0, 255).astype(np.uint8).squeeze())


def _draw_background(infrared: bool, rng: np.random.Generator) -> Image.Image:
    base = rng.uniform(20, 70) if infrared else rng.uniform(90, 190, 3)
    size = np.array([WIDTH, HEIGHT]) * _OVERSAMPLING

    def sample_color() -> Color:
        return tuple(np.broadcast_to(base + rng.uniform(-25, 25, np.shape(base)), 3).clip(0, 255).astype(int))

    image = Image.new("RGB", size.tolist(), sample_color())
    canvas = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 8)):
        corners = np.sort(rng.uniform(-0.2, 1.2, (2, 2)), 0) * size
        (canvas.rectangle if rng.random() < 0.7 else canvas.ellipse)(corners.ravel().tolist(), sample_color())
    return image


class _Figure:
    """Draws in body coordinates: x is 0 on the body axis, and y runs from 0 at the head to 1 at the feet."""

    def __init__(self, image: Image.Image, person: Person, palette: dict[str, Color], rng: np.random.Generator) -> None:
        self.canvas, self.person, self.palette, self.rng = ImageDraw.Draw(image), person, palette, rng
        self.scale = image.height * rng.uniform(0.84, 0.97)
        self.origin = image.width * rng.uniform(0.44, 0.56), (image.height - self.scale) * rng.random()
        self.lean = rng.uniform(-0.05, 0.05)

    def to_pixels(self, points: tuple[Point, ...]) -> list[Point]:
        left, top = self.origin
        return [(left + (x + self.lean * (y - 0.5)) * self.scale, top + y * self.scale) for x, y in points]

    def draw_line(self, part: str, width: float, *points: Point) -> None:
        self.canvas.line(self.to_pixels(points), self.palette[part], round(width * self.scale), "curve")

    def draw_disc(self, part: str, center: Point, radius: float) -> None:
        self.canvas.circle(self.to_pixels((center,))[0], radius * self.scale, self.palette[part])

    def draw_trapezoid(self, part: str, top: float, bottom: float, upper: float, lower: float, x: float = 0) -> None:
        """Draws a trapezoid that is centered on `x`, with the half-widths `upper` and `lower`."""
        corners = (x - upper, top), (x + upper, top), (x + lower, bottom), (x - lower, bottom)
        self.canvas.polygon(self.to_pixels(corners), self.palette[part])

    def draw_limb(
        self, start: Point, length: float, angle: float, width: float, segments: list[tuple[str, float, float]]
    ) -> Point:
        def interpolate(fraction: float) -> Point:
            return start[0] + fraction * length * math.sin(angle), start[1] + fraction * length * math.cos(angle)

        for part, first, last in [("skin", 0, 1), *segments]:
            self.draw_line(part, width, interpolate(first), interpolate(last))
        return interpolate(1)

    def draw(self) -> None:
        person = self.person
        if person.bag == "backpack":
            self.draw_trapezoid("bag", 0.13, 0.4, person.shoulders + 0.05, person.shoulders + 0.07)
        self.draw_legs()
        self.draw_torso()
        for side in (-1, 1):
            shoulder, angle = (side * (person.shoulders + 0.01), 0.19), side * self.rng.uniform(0.03, 0.28)
            hand = self.draw_limb(shoulder, 0.33, angle, 0.8 * person.limb_width, [("top", 0, person.sleeve)])
        if person.bag == "case":
            self.draw_trapezoid("bag", hand[1], hand[1] + 0.17, 0.05, 0.05, hand[0])
        elif person.bag == "satchel":
            self.draw_line("bag", 0.02, (-person.shoulders, 0.18), (person.waist, 0.45))
            self.draw_disc("bag", (person.waist, 0.48), 0.065)
        self.draw_head()

    def draw_legs(self) -> None:
        person = self.person
        covered_fraction = {"trousers": 1.0, "shorts": 0.42}.get(person.legwear, 0.0)
        segments = [("bottom", 0.0, covered_fraction), ("shoes", 0.72 if person.boots else 0.93, 1.0)]
        for side in (-1, 1):
            self.draw_limb(
                (side * person.waist / 2, 0.52),
                0.48,
                side * self.rng.uniform(-0.03, 0.2),
                1.2 * person.limb_width,
                segments,
            )
        bottom, flare = {"skirt": (0.72, 0.06), "gown": (0.9, 0.07)}.get(person.legwear, (0.56, 0.005))
        self.draw_trapezoid("bottom", 0.41, bottom, person.waist, person.waist + flare)

    def draw_torso(self) -> None:
        person = self.person

        def draw_band(part: str, top: float, bottom: float) -> None:
            self.draw_trapezoid(
                part, top, bottom, *np.interp([top, bottom], [0.17, person.hem], [person.shoulders, person.waist])
            )

        draw_band("top", 0.17, person.hem)
        band_tops: dict[str, Any] = {
            "hoops": np.arange(0.2, person.hem - 0.04, 0.08),
            "band": [0.28, 0.32],
            "yoke": [0.17, 0.21],
        }
        for top in band_tops.get(person.pattern, []):
            draw_band("pattern", top, top + 0.04)
        for fraction in {"stripes": [-0.7, 0, 0.7], "zip": [0]}.get(person.pattern, []):  # type: ignore[attr-defined]
            self.draw_line("pattern", 0.032, (fraction * person.shoulders, 0.17), (fraction * person.waist, person.hem))
        if person.pattern == "badge":
            self.draw_disc("pattern", (0, 0.29), 0.055)
        elif person.pattern == "sash":
            self.draw_line("pattern", 0.05, (0.8 * person.shoulders, 0.18), (-0.8 * person.waist, person.hem - 0.02))

    def draw_head(self) -> None:
        head, offset = self.person.head, self.rng.uniform(-0.015, 0.015)
        if head == "long":
            self.draw_trapezoid("hair", 0.06, 0.23, 0.075, 0.085)
        if head in ("short", "long"):
            self.draw_disc("hair", (0, 0.07), 0.075)
        self.draw_line("skin", 0.04, (0, 0.12), (0, 0.175))
        self.draw_disc("skin", (offset, 0.095), 0.055)
        if head == "hat":
            self.draw_trapezoid("hair", 0.0, 0.06, 0.045, 0.055)
            self.draw_line("hair", 0.025, (-0.115, 0.06), (0.115, 0.06))
