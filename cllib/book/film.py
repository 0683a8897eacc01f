"""Trained landers in flight: a panel for each run, with all its seeds in the air at once.

One episode says little, since even a good agent crashes now and then. So no seed is picked, and
each panel keeps the mean of its episodes so far.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, cast

import gymnasium as gym
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from cllib.book import player
from cllib.book.chapters.control import Control, has_box2d
from cllib.book.display import say
from cllib.continual.agents.episodes import Action, Episode, best_actions
from cllib.errors import UsageError
from cllib.runs.results import Result
from cllib.training.seeds import stack

if TYPE_CHECKING:
    from Box2D import b2Body
    from gymnasium.envs.box2d import LunarLander

_STEPS_A_FRAME, _FRAMES_A_SECOND = 15, 10
_HOLD = 8  # frames for which the last landing stays
_WORLD = 20, 40 / 3  # what LunarLander shows, in Box2D's metres
_PIXELS_A_METRE, _HEADER, _COLUMNS = 12, 42, 2
_COLOURS = "black", "white", "orange", "mediumpurple"

Polygon = list[tuple[float, float]]


class Flight:
    """An episode, with its ground and the lander's outline in each frame."""

    def __init__(self, env: gym.Env, start: int) -> None:
        self.episode = Episode(env, 0, "film", start)  # the same for every seed of every run
        self.world = cast("LunarLander", env.unwrapped)
        self.sky = self.world.sky_polys
        self.pad = [
            (x, self.world.helipad_y) for x in (self.world.helipad_x1, self.world.helipad_x2)
        ]
        self.poses: list[list[Polygon]] = []

    def step(self, action: Action) -> None:
        self.episode.step(action)
        if self.episode.over or len(self.episode.actions) % _STEPS_A_FRAME == 1:
            self.poses.append([_outline(body) for body in self.world.drawlist])


def _outline(body: b2Body) -> Polygon:
    return [tuple(body.transform * corner) for corner in body.fixtures[0].shape.vertices]


def fly(run: Result[Control], starts: int) -> list[tuple[Flight, ...]]:
    """For each start, every seed's flight on its final weights."""
    settings = run.experiment
    if not settings.env.startswith("LunarLander"):
        raise UsageError(f"only LunarLander can be filmed, not {settings.env}")
    policies = map(settings.restore, run["weights"])
    policy = stack(lambda: next(policies), run.seeds)
    flights = [[Flight(settings.environment(), n) for n in range(starts)] for _ in run.seeds]
    while not all(flight.episode.over for flight in chain(*flights)):
        actions = best_actions(
            policy, [[flight.episode.state for flight in row] for row in flights]
        )
        for flight, action in zip(chain(*flights), chain(*actions), strict=True):
            if not flight.episode.over:
                flight.step(action)
    return list(zip(*flights, strict=True))


def _canvas(width: int, height: int, colour: str) -> Image.Image:
    """All canvases share one short palette, which keeps the frames small and quick to encode."""
    canvas = Image.new("P", (width, height), _COLOURS.index(colour))
    canvas.putpalette([part for name in _COLOURS for part in ImageColor.getrgb(name)])
    return canvas


@lru_cache(16)
def _header(text: str, width: int) -> Image.Image:
    header = _canvas(width, _HEADER, "black")
    ImageDraw.Draw(header).text((6, 1), text, "orange", ImageFont.load_default(17))
    return header


def _pixels(polygon: Polygon) -> Polygon:
    return [(x * _PIXELS_A_METRE, _HEADER + (_WORLD[1] - y) * _PIXELS_A_METRE) for x, y in polygon]


def _panel(label: str, starts: Sequence[Sequence[Flight]], frame: int) -> Image.Image:
    """A frame of the last of `starts`, each of which holds a flight for every seed."""
    *earlier, flights = starts
    width, height = (round(metres * _PIXELS_A_METRE) for metres in _WORLD)
    panel = _canvas(width, _HEADER + height, "white")
    draw = ImageDraw.Draw(panel)
    for polygon in flights[0].sky:
        draw.polygon(_pixels(polygon), "black")
    draw.line(_pixels(flights[0].pad), "orange", width=3)
    for flight in flights:
        for polygon in flight.poses[min(frame, len(flight.poses) - 1)]:
            draw.polygon(_pixels(polygon), "mediumpurple", "white")
    ended = [flight.episode.total for start in earlier for flight in start]
    ended += [flight.episode.total for flight in flights if frame >= len(flight.poses) - 1]
    mean = f"{len(ended)} flights, mean {np.mean(ended):.0f}" if ended else ""
    panel.paste(_header(f"{label}\n{mean}", width))
    return panel


def _sheet(panels: Sequence[Image.Image]) -> Image.Image:
    width, height = (size + 2 for size in panels[0].size)
    rows = -(-len(panels) // _COLUMNS)
    sheet = _canvas(width * _COLUMNS, height * rows, "mediumpurple")
    for number, panel in enumerate(panels):
        row, column = divmod(number, _COLUMNS)
        sheet.paste(panel, (column * width + 1, row * height + 1))
    return sheet


def show(runs: Mapping[str, Result[Control]], description: str, starts: int = 10) -> None:
    if not has_box2d():
        say("> **Not shown**, since it needs Box2D, which `make book` builds with a C++ compiler.")
        return
    flights = {label: fly(run, starts) for label, run in runs.items()}
    frames, positions = [], []
    for start in range(starts):
        length = max(len(flight.poses) for of_run in flights.values() for flight in of_run[start])
        sheets = [
            _sheet([_panel(label, flights[label][: start + 1], frame) for label in runs])
            for frame in range(length)
        ]
        frames += sheets + sheets[-1:] * _HOLD
        positions += [f"{start + 1} of {starts}"] * (length + _HOLD)
    tested = ", ".join(f"{label} {run['testing'][:, -1].mean():.0f}" for label, run in runs.items())
    player.show(
        frames,
        {"Start": positions},
        description,
        f"Every seed's final weights, flown from the same {starts} starts towards the orange pad. "
        "Each panel shows all its seeds at once, and the mean reward of the flights that have "
        f"ended so far. The last test of training, from other starts, gave: {tested}.",
        frames_a_second=_FRAMES_A_SECOND,
    )
