"""Decides whether array files hold samples, episodes or time steps."""

from __future__ import annotations

from tfstream.datasets.inputs.array_io import hdf5
from tfstream.datasets.inputs.arrays import layouts
from tfstream.datasets.inputs.arrays.array_episodes import ArrayEpisodes
from tfstream.datasets.inputs.arrays.array_files import ArrayFiles
from tfstream.datasets.inputs.arrays.step_files import StepFiles
from tfstream.datasets.inputs.base import Input, InputRequest


def open_arrays(request: InputRequest) -> Input:
    if request.episodes.sample_per_file:
        return StepFiles(request)
    return ArrayEpisodes(request) if any(request.episodes) or _has_episode_groups(request) else ArrayFiles(request)


def _has_episode_groups(request: InputRequest) -> bool:
    """Not if --fields gives whole paths, such as data/demo_0/actions: those are the columns of one table."""
    path = request.files[0]
    if not layouts.groups_of(path, request.episodes, len(request.files) == 1):
        return False
    given = (request.choice.fields or {}).values()
    with hdf5.opened(path) as file:
        return not given or not all(key in file for key in given)
