"""The samples that every benchmark uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfstream import Field

SCHEMAS: dict[str, dict[str, Field]] = {
    "step": {
        "obs": Field("float32", (17,)),
        "action": Field("float32", (6,)),
        "reward": Field("float32"),
        "done": Field("bool"),
        "t": Field("int64"),
    },
    "signal": {"rf_signal": Field("float32", (1024, 2)), "label": Field("int64"), "snr": Field("float32")},
    "frame": {"image": Field("uint8", (224, 224, 3)), "action": Field("float32", (7,)), "t": Field("int64")},
    "caption": {"tokens": Field("int32", (None,)), "jpeg": Field("bytes"), "t": Field("int64")},
}


def columns(workload: str, count: int, seed: int = 0) -> dict[str, Any]:
    """`count` samples of noise. The integer scalar (`t` or `label`) counts from 0, so that readers can be checked."""
    rng = np.random.default_rng(seed)
    made: dict[str, Any] = {}
    for key, field in SCHEMAS[workload].items():
        if key == "tokens":
            made[key] = np.fromiter(
                (rng.integers(0, 50_000, n, np.int32) for n in rng.integers(16, 512, count)), object
            )
        elif key == "jpeg":
            made[key] = np.fromiter((rng.bytes(n) for n in rng.integers(10_000, 30_000, count)), object)
        elif field.dtype == np.int64:
            made[key] = np.arange(count)
        elif field.dtype == np.bool_:
            made[key] = rng.random(count) < 0.01
        elif field.dtype == np.uint8:
            made[key] = rng.integers(0, 256, (count, *field.shape), np.uint8)
        else:
            made[key] = rng.standard_normal((count, *field.shape), np.float32)
    return made


def samples(workload: str, count: int, seed: int = 0) -> list[dict[str, Any]]:
    """The same samples one by one, as a simulator has them: arrays, and Python scalars."""
    made = {k: list(c) if c.ndim > 1 else c.tolist() for k, c in columns(workload, count, seed).items()}
    return [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]


def atari(count: int, game: str = "Breakout") -> dict[str, Any]:
    """Steps of random play, with the usual 84x84 grey frames: every fourth, as the maximum of two, scaled by area."""
    from ale_py import ALEInterface, LoggerMode, roms
    from PIL import Image

    ALEInterface.setLoggerMode(LoggerMode.Error)
    console = ALEInterface()
    console.setInt("random_seed", 0)
    console.loadROM(roms.get_rom_path(game.lower()))
    moves = console.getMinimalActionSet()
    rows = []
    episode = step = 0
    for action in np.random.default_rng(0).integers(len(moves), size=count).tolist():
        reward = sum(console.act(moves[action]) for _ in range(3))
        screen = console.getScreenGrayscale()
        reward += console.act(moves[action])
        screen = np.maximum(screen, console.getScreenGrayscale())
        frame = np.asarray(Image.fromarray(screen).resize((84, 84), Image.Resampling.BOX))
        rows.append((frame, action, np.float32(reward), episode, step, console.game_over()))
        step += 1
        if console.game_over():
            console.reset_game()
            episode, step = episode + 1, 0
    keys = ("observation", "action", "reward", "episode_id", "step", "is_last")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def field(count: int, shape: tuple[int, ...] = (256, 256), steps: int = 10) -> Any:
    """One velocity component of decaying turbulence in a periodic square or cube, as float32, every `steps` steps.

    It solves the incompressible Navier-Stokes equations pseudo-spectrally, with the two-thirds rule and Heun's method.
    """
    side, axes = shape[0], tuple(range(-len(shape), 0))
    whole, half = np.fft.fftfreq(side, 1 / side), np.fft.rfftfreq(side, 1 / side)
    k = np.array(np.meshgrid(*[whole] * (len(shape) - 1), half, indexing="ij"))
    k2 = (k * k).sum(0)
    dt = 0.5 / side
    decay = np.exp(-dt * k2 * 0.5 / side)  # by viscosity, in one step

    def project(spectrum: Any) -> Any:
        return (spectrum - k * (k * spectrum).sum(0) / np.maximum(k2, 1)) * (k2 < (side / 3) ** 2)

    def advection(spectrum: Any) -> Any:
        u = np.fft.irfftn(spectrum, shape, axes)
        return project(-1j * np.array([(k * np.fft.rfftn(part * u, axes=axes)).sum(0) for part in u]))

    noise = np.random.default_rng(0).standard_normal((len(shape), *shape))
    spectrum = project(np.fft.rfftn(noise, axes=axes) * k2 * np.exp(-k2 / 16))
    spectrum /= np.fft.irfftn(spectrum, shape, axes).std()
    fields = np.empty((count, *shape), np.float32)
    for number in range(count):
        for _ in range(steps):
            first = dt * advection(spectrum)
            spectrum = decay * (spectrum + first / 2) + dt / 2 * advection(decay * (spectrum + first))
        fields[number] = np.fft.irfftn(spectrum[0], shape, axes)
    return fields


def depth(count: int) -> Any:
    """640x480 depth images in millimetres, as uint16: balls on a floor before a wall, with 1 mm of noise."""
    rng = np.random.default_rng(0)
    right, down = np.meshgrid(np.linspace(-0.6, 0.6, 640), np.linspace(-0.45, 0.45, 480))
    rays = np.stack([right, down, np.ones_like(down)], -1)
    squares = (rays * rays).sum(-1)
    images = np.empty((count, 480, 640), np.uint16)
    for image in images:
        distance = np.minimum(3 / (1 + rng.uniform(-0.4, 0.4) * right), 0.5 / np.maximum(down + 0.1, 1e-3))
        for x, z, radius in rng.uniform((-0.8, 1, 0.05), (0.8, 2.5, 0.2), (8, 3)):
            centre = np.array([x, 0.5 - 0.1 * z - radius, z])
            nearest = rays @ centre / squares
            inside = nearest**2 - (centre @ centre - radius**2) / squares
            distance = np.where(inside > 0, np.minimum(distance, nearest - np.sqrt(abs(inside))), distance)
        image[:] = np.rint(1000 * distance + rng.standard_normal(image.shape))
    return images


def counter(workload: str) -> str:
    """The key of the field that counts the samples."""
    return "label" if workload == "signal" else "t"
