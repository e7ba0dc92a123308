"""Finds out whether anything listens at an address. ZeroMQ hides that: it queues messages and keeps connecting."""

from __future__ import annotations

import socket


def refuses(address: str, timeout: float) -> bool:
    """True only if it is certain, within `timeout` seconds, that nothing listens at `address`."""
    scheme, _, place = address.partition("://")
    try:
        if scheme == "ipc":
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(timeout)
                probe.connect(f"\0{place[1:]}" if place.startswith("@") else place)
        else:
            host, _, port = place.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout).close()
    except (ConnectionRefusedError, FileNotFoundError):
        return True
    except OSError:
        return False
    return False
