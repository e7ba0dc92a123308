"""Takes out each safeguard in turn. The crash trials or the protocol's model must then fail."""

import ast
import inspect
import logging
import sys
import textwrap
from functools import partial
from pathlib import Path
from unittest import mock

import tfstream
from tests.faults import model
from tests.faults.crashes import Trial, plans
from tfstream import atomic
from tfstream.store.format import trailer
from tfstream.store.format.producer_table import ProducerTable
from tfstream.store.fs import disk, named_readers
from tfstream.store.read import journal_follower
from tfstream.store.write import recovery, shard_writer
from tfstream.store.write.commit_log import Log
from tfstream.store.write.housekeeping import retention, sealing
from tfstream.store.write.sequencer import Sequencer

_PROTOCOL = {
    "trimming resent samples": (Sequencer, "offer", "min(max(0, seat.expected - number), count)", "0"),
    "refusing samples after a gap": (Sequencer, "offer", "number - skipped > seat.expected", "False"),
    "numbers in commits": (
        ProducerTable,
        "note",
        "commit.numbers.extend(numbers.values())",
        "commit.producers[:] = []",
    ),
    "numbers in headers": (ProducerTable, "carry", "self._numbers.items()", "[]"),
    "confirming only what is synced": (
        Log,
        "offer",
        "self.trimmed +=",
        "seat.durable = seat.expected; self.trimmed +=",
    ),
}


def sites(modules=(atomic, disk, shard_writer, recovery, sealing, retention, named_readers, journal_follower)):
    """Every call that syncs: a name, and a file and a line."""
    for module in modules:
        for function in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(function, ast.FunctionDef) and function.name not in ("sync", "sync_folder"):
                for call in ast.walk(function):
                    called = ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
                    if called in ("sync", "sync_folder", "_sync"):
                        name = f"{Path(module.__file__).name}:{call.lineno} {function.name}: {called}"
                        yield name, (module.__file__, call.lineno)


def _catch_on_disk(scratch, site, singles):
    tailed = site[0] == journal_follower.__file__
    # Only a fault that leaves something unsynced behind gives recovery anything to do.
    steps = ("_begin: sync folder", "_write_entry: sync", "_commit: sync")
    unsynced = sorted((plan for step in steps for plan in singles[step] if "power cut" not in plan.values()), key=min)
    faults = ([] if site[0] == recovery.__file__ else [{}] * 10) + unsynced[:10] * 2 + unsynced * 3
    for seed, plan in enumerate(faults):
        try:
            Trial(scratch, seed, plan, tailed=tailed, skipped=site, trailers=not tailed).run()
        except (AssertionError, tfstream.Error) as error:
            return f"in trial {seed}, {error}".replace(str(scratch), "")
    return None


def _catch_without(scratch, module, name, stand_in, plans):
    with mock.patch.object(module, name, stand_in):
        for seed, plan in enumerate(plans * 3):
            try:
                Trial(scratch, seed, plan, tailed=True).run()
            except (AssertionError, tfstream.Error) as error:
                return f"in trial {seed}, {error}".replace(str(scratch), "")
    return None


def _catch_in_protocol(scratch, owner, name, old, new):
    source, made = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert source.count(old) == 1, f"{owner.__name__}.{name} no longer has: {old}"
    exec(f"from __future__ import annotations\n{source.replace(old, new)}", vars(sys.modules[owner.__module__]), made)
    with mock.patch.object(owner, name, made[name]):
        try:
            model.explore(scratch, 500, shrink=False)
        except AssertionError as error:
            return str(error)
    return None


def mutants(scratch, long):
    logging.disable(logging.WARNING)
    singles, _ = plans(scratch)
    hunts = {name: partial(_catch_on_disk, scratch, site, singles) for name, site in sites()}
    hunts.update({name: partial(_catch_in_protocol, scratch, *change) for name, change in _PROTOCOL.items()})
    # After a failed sync of the shard, the kill comes before the writer can cut the records off.
    unseen = [{**plan, min(plan) + 1: "kill"} for plan in singles["_commit: sync"] if "error" in plan.values()]
    seen = [plan for plan in singles["_write_entry: sync"] if "error" in plan.values()]
    for name, change in {
        "trailers": (trailer, "pack", lambda payload: b"", seen),
        "copying records whose sync may have failed": (recovery, "_rewrite_shard", lambda *_: True, unseen),
        "restoring an entry of which nothing is left": (recovery, "_rewrite_shard", lambda *_: False, seen),
    }.items():
        hunts[name] = partial(_catch_without, scratch, *change)
    caught = 0
    for name, hunt in hunts.items():
        how = hunt()
        print(f"without {name}: {how or 'NOT CAUGHT':.110}", flush=True)
        caught += bool(how)
    assert caught == len(hunts)
    return {"taken out": len(hunts), "caught": caught}
