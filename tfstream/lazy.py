"""Lets a package offer names without importing their modules until they are first used.

That keeps `import tfstream` light. It also makes imports safe in threads: if a package's `__init__` imports its own
modules, while another thread imports one of those directly, Python's import locks form a cycle and one import fails.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any


def export(package: str, homes: Mapping[str, str]) -> None:
    """`homes` maps each name to its module, relative to `package`. A name that maps to itself is that module."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        value = namespace[name] = module if homes[name] == name else getattr(module, name)
        return value

    namespace["__getattr__"] = load
    namespace["__dir__"] = lambda: sorted({*homes, *namespace})
