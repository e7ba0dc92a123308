"""Runs scripts with the real LeRobot and Hugging Face `datasets`, which have an environment of their own.

They need an older PyAV than tfstream does, so they cannot share ours. A script there has no tfstream.
"""

import os
import subprocess

from tests import programs

PYTHON = os.environ.get("TFSTREAM_LEROBOT_PYTHON", "/opt/tfstream-tools/lerobot/bin/python")


def environment(home):
    """Keeps Hugging Face's libraries off the network, and their caches in the folder `home`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
    return inherited | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def run(script, *arguments, folder):
    """What a script prints, which must succeed. `script` is a `Path`, or source as text. It runs in `folder`.

    Importing LeRobot takes several seconds, so put all of a test's checks in one script.
    """
    programs.need("LeRobot (set TFSTREAM_LEROBOT_PYTHON to a Python that has it)", PYTHON)
    source = ["-c", script] if isinstance(script, str) else [script]
    command = [PYTHON, *map(str, [*source, *arguments])]
    env = environment(os.path.join(folder, "hf-home"))
    # Training takes minutes on a machine that is busy.
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
