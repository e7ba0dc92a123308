"""The model of the ingest protocol, with bounds so small that every message needs a turn and a row takes 3 pieces."""

import functools
import types

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from tests.faults import model
from tfstream.store.write import large_record, sequencer
from tfstream.wire import flow_control, ingest_client, ingest_server, messages, turns

PIECE = 4
clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)


class InPieces(model.Protocol):
    @rule(who=st.integers(0, 2), pieces=st.integers(0, 3))
    def send_some_pieces(self, who, pieces):
        """The rest stay in flight, for the next fault."""
        self.send(who, 1, arrives=False)
        self._round()
        self._pump(who)
        due = [message for message in self._flying if isinstance(message[2], messages.TwoFrames)]
        for message in due[:pieces]:
            self._flying.remove(message)
            self._deliver(message)
        self._counts["samples left in part"] += 0 < pieces < len(due)

    @rule()
    def fall_silent(self):
        self._now += 4
        clock.now = self._now
        self._host.settle()

    @invariant()
    def two_turns_at_most(self):
        assert sum(len(line.given) for line in self._host.intake._turns._lines) <= 2

    def _round(self, *fate):
        clock.now = self._now
        super()._round(*fate)

    def _exchange(self, done):
        """Each message takes a round trip for its turn."""
        for _ in range(300):
            self._round()
            if done():
                return
        raise AssertionError("the protocol is stuck")


def test_samples_in_pieces_are_stored_once_each_and_in_order_through_any_faults(tmp_path, monkeypatch):
    for owner, name, value in [
        (model, "Protocol", InPieces),
        (model, "Intake", functools.partial(ingest_server.Intake, piece_bytes=PIECE)),
        (messages, "PIECE_BYTES", PIECE),
        (ingest_client, "FIRST_WINDOW", 1),
        (flow_control, "_SMALLEST_WINDOW", 1),
        (flow_control, "_LARGEST_WINDOW", 1),
        (ingest_server, "time", clock),
        (flow_control, "time", clock),
        (turns, "_LINE_BYTES", 0),
        (turns, "_PATIENCE", 2),
        (turns, "_PATIENCE_ALONE", 3),
        (sequencer, "LARGE_ROW", 1),
        (large_record, "_WRITE_BYTES", 32),
    ]:
        monkeypatch.setattr(owner, name, value)
    counts = model.explore(tmp_path, 20, shrink=False)
    assert counts["samples left in part"] and counts["kills"] and counts["power cuts"] and counts["disk errors"]
