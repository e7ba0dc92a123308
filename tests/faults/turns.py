"""Two writers of annotations take turns on the simulated disk, with a fault at each file operation in turn.

After each turn, whatever a power cut could leave must hold every annotation that was confirmed or seen, once each.
"""

import contextlib
import logging
import random
from unittest import mock

from tests.faults.crashes import KINDS
from tests.faults.simdisk import Crash, SimDisk, UnsyncedDisk, failure, restore
from tfstream import StorageError
from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.store.format.layout import StreamFolder, annotations_of
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.annotation_log import AnnotationLog, Origin

_COUNT = 5
_SEALED_AFTER = 2


def _log(top, disk):
    return AnnotationLog(StreamFolder(top, "s"), bytes(16), disk, 0)


def _episodes(top):
    source = AnnotationSource(RootSource(top, "s"), RootSource(top, annotations_of("s")), "s")
    found = []
    with contextlib.closing(source):
        while len(found) < source.count():
            found += source.read(len(found), source.count())
    assert found == [(number, {"n": number}) for number in range(len(found))], "an annotation is repeated or changed"
    return len(found)


class _Trial:
    def __init__(self, scratch, seed, faults):
        self._top, self._copy = scratch / "live", scratch / "copy"
        self._rng, self._faults = random.Random(seed), faults
        self._fault = None
        self._promised = self.operations = self.images = 0
        self._boot([("s", None)])

    def run(self):
        with mock.patch("os.fsync", lambda fd: self._disk.fsync(fd)):
            number = 0
            while number < _COUNT:
                log = self._rng.choice(self._logs)
                try:
                    log.append_once([(number, f'{{"n":{number}}}')], Origin((bytes(16), False), number))
                    self._promised = number + 1
                    if number == _SEALED_AFTER:
                        log.seal()
                    number += 1
                except (Crash, StorageError):
                    assert self._fault is not None
                    self._restart(log)
                self._imagine_power_cuts()
            assert _episodes(self._top) == _COUNT
        return self

    def _boot(self, image):
        restore(image, self._top)
        self._disk = SimDisk(self._top, self._rng, self._before)
        self._logs = [_log(self._top, self._disk) for _ in range(2)]

    def _before(self, operation):
        if self._fault in ("kill", "power cut"):
            raise Crash
        self.operations += 1
        if (kind := self._faults.get(self.operations)) is not None:
            self._fault = kind
            raise failure(operation) if kind == "error" else Crash

    def _restart(self, log):
        self._disk.close_all()
        if self._fault == "power cut":
            self._boot(self._disk.image(self._rng.random()))
        elif self._fault == "kill":  # the other writer lives on, with what it knew
            self._logs[self._logs.index(log)] = _log(self._top, self._disk)
        self._fault = None
        self._promised = max(self._promised, _episodes(self._top))

    def _imagine_power_cuts(self):
        for image in {self._disk.image(share) for share in (0, 0.5)}:
            self.images += 1
            restore(image, self._copy)
            assert _log(self._copy, UnsyncedDisk()).seal() == _episodes(self._copy) >= self._promised, "some were lost"


def turns(scratch, long):
    logging.disable(logging.WARNING)
    rng, count = random.Random(0), _Trial(scratch, 0, {}).run().operations
    plans = [{number: kind} for number in range(1, count + 1) for kind in (KINDS if long else [rng.choice(KINDS)])]
    for _ in range(500 if long else 10):  # the second fault falls into the recovery from the first
        number = rng.randint(1, count)
        plans.append({number: rng.choice(KINDS), number + rng.randint(1, 12): rng.choice(KINDS)})
    images = 0
    for seed, faults in enumerate(plans):
        try:
            images += _Trial(scratch, seed, faults).run().images
        except Exception as error:
            raise AssertionError(f"seed {seed}, faults {faults}") from error
    return {"operations": count, "trials": len(plans), "power cuts recovered": images}
