"""The workload `camera`: two rendered 640x480 views of a textured MuJoCo scene, at 30 frames a second.

An arm sweeps over a table and knocks things about. The camera `front` stands still, and `wrist` rides on the arm.
Rendering without a GPU is slow, so the frames are kept in a file in the temporary folder.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

CAMERAS = ("front", "wrist")
SHAPE = (480, 640, 3)
FRAMES = 150
RATE = 30

_SCENE = """
<mujoco>
  <option timestep="0.002"/>
  <visual><quality shadowsize="2048" offsamples="4"/><headlight ambient=".35 .35 .35" diffuse=".3 .3 .3"/></visual>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".5 .5 .55" rgb2=".3 .35 .4" width="256" height="256"/>
    <texture name="wood" type="2d" builtin="flat" rgb1=".7 .5 .3" width="512" height="512"/>
    <texture name="plaster" type="2d" builtin="flat" rgb1=".75 .75 .7" width="512" height="512"/>
    <texture name="print" type="cube" builtin="checker" rgb1=".9 .9 .9" rgb2=".5 .5 .5" width="128" height="128"/>
    <material name="floor" texture="tiles" texrepeat="12 12"/>
    <material name="table" texture="wood"/>
    <material name="wall" texture="plaster" texrepeat="2 2"/>
    <material name="thing" texture="print"/>
  </asset>
  <worldbody>
    <light pos=".6 -.8 2.5" dir="-.2 .3 -1" diffuse=".6 .6 .6"/>
    <geom type="plane" size="3 3 .1" pos="0 0 -.7" material="floor"/>
    <geom type="plane" size="3 3 .1" pos="0 1.3 0" euler="90 0 0" material="wall"/>
    <geom type="box" size=".8 .6 .02" pos="0 0 -.02" material="table"/>
    <camera name="front" pos="0 -1 .65" xyaxes="1 0 0 0 .5 .87"/>
    <body pos="0 .4 0">
      <joint name="shoulder" axis="0 0 1" damping="4"/>
      <geom type="capsule" fromto="0 0 .06 0 0 .4" size=".04" rgba=".85 .85 .85 1"/>
      <geom type="capsule" fromto="0 0 .4 0 -.28 .4" size=".035" rgba=".9 .5 .15 1"/>
      <body pos="0 -.28 .4">
        <joint name="elbow" axis="0 0 1" damping="2"/>
        <geom type="capsule" fromto="0 0 0 0 -.22 -.1" size=".03" rgba=".85 .85 .85 1"/>
        <geom type="capsule" fromto="0 -.22 -.1 0 -.22 -.32" size=".015" rgba=".25 .25 .3 1"/>
        <geom type="box" pos="0 -.22 -.35" size=".012 .07 .035" rgba=".25 .25 .3 1"/>
        <camera name="wrist" pos=".08 -.08 -.08" xyaxes="-1 0 0 0 -.95 .3" fovy="60"/>
      </body>
    </body>
    {things}
  </worldbody>
  <actuator><position joint="shoulder" kp="60"/><position joint="elbow" kp="30"/></actuator>
</mujoco>
"""


def frames() -> dict[str, Any]:
    """For each camera, `FRAMES` frames. They are mapped from a file, and cannot be written."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    path = Path(tempfile.gettempdir(), f"tfstream-camera-{os.getuid()}-{version}.npy")
    if not path.exists():  # in a process of its own, since OSMesa's LLVM clashes with that of other libraries
        subprocess.run([sys.executable, __file__, path], env={"MUJOCO_GL": "osmesa", **os.environ}, check=True)
    return dict(zip(CAMERAS, np.asarray(np.load(path, mmap_mode="r")), strict=True))


def _things(random: np.random.Generator) -> str:
    bodies = []
    for number in range(14):
        x, y = -0.42 + 0.14 * (number % 7), -0.14 + 0.16 * (number // 7)
        red, green, blue = random.uniform(0.25, 0.95, 3)
        kind = ("box", "sphere", "cylinder")[number % 3]
        geom = f'<geom type="{kind}" size=".035 .035 .035" material="thing" rgba="{red} {green} {blue} 1"/>'
        bodies.append(f'<body pos="{x} {y} .04" euler="0 0 {40 * number}"><freejoint/>{geom}</body>')
    return "".join(bodies)


def _add_grain(model: Any, name: str, stretch: float, random: np.random.Generator) -> None:
    """Shades a flat texture with detail at every scale, falling off with frequency as in photographs."""
    texture = model.texture(name)
    side = int(texture.width[0])
    frequency = np.hypot(stretch * np.fft.fftfreq(side)[None], np.fft.fftfreq(side)[:, None])
    grain = np.fft.ifft2(np.fft.fft2(random.standard_normal((side, side))) / np.maximum(frequency, 0.01)).real
    pixels = model.tex_data[texture.adr[0] :][: 3 * side * side].reshape(side, side, 3)
    pixels[:] = np.clip(pixels * (1 + 0.12 * grain / grain.std())[..., None], 0, 255)


def _render(path: str) -> None:
    import mujoco

    random = np.random.default_rng(0)
    model = mujoco.MjModel.from_xml_string(_SCENE.format(things=_things(random)))
    _add_grain(model, "wood", 6, random)
    _add_grain(model, "plaster", 1, random)
    data = mujoco.MjData(model)
    rendered = np.empty((len(CAMERAS), FRAMES, *SHAPE), np.uint8)
    with mujoco.Renderer(model, *SHAPE[:2]) as renderer:
        for frame in range(FRAMES):
            data.ctrl[:] = 0.6 * np.sin(1.3 * data.time), 0.7 * np.sin(0.9 * data.time)
            while data.time < (frame + 1) / RATE:
                mujoco.mj_step(model, data)
            for number, camera in enumerate(CAMERAS):
                renderer.update_scene(data, camera)
                rendered[number, frame] = renderer.render()
    partial = f"{path}.{os.getpid()}.npy"
    np.save(partial, rendered)
    os.replace(partial, path)


if __name__ == "__main__":
    _render(sys.argv[1])
