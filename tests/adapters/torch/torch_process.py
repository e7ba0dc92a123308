"""Runs tests in one shared process that has PyTorch and never TensorFlow.

The `tfrecord` package crashes beside TensorFlow, and a fork after TensorFlow has started threads can hang.
"""

import concurrent.futures
import functools
import importlib
import multiprocessing
import sys
import warnings

import pytest

_pools = []


def _call(module, name, arguments):
    assert "tensorflow" not in sys.modules
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure


def apart(test):
    """The test's arguments are pickled."""

    @functools.wraps(test)
    def run(**arguments):
        if not _pools:
            _pools.append(concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        future = _pools[0].submit(_call, test.__module__, test.__name__, arguments)
        try:
            future.result(240)
        finally:
            if not future.done() or isinstance(future.exception(), concurrent.futures.BrokenExecutor):
                for process in _pools.pop()._processes.values():
                    process.kill()

    return run
