"""Turns the codec's fast paths off."""

import contextlib
from unittest import mock

from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.fixed_layout import FixedLayoutReader


@contextlib.contextmanager
def only_the_reference():
    with (
        mock.patch.object(FixedLayoutReader, "read", return_value=None),
        mock.patch.object(FeatureTable, "of", return_value=None),
        mock.patch.object(framing, "_intact", return_value=False),
    ):
        yield
