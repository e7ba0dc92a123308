"""What ZeroMQ does not do with addresses: resolve a host name in both IP families, and see whether anything listens.

ZeroMQ connects to a name in one of the two families only, and does not bind to a name at all.
"""

from __future__ import annotations

import errno
import ipaddress
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class HostRoute:
    """What a ZeroMQ socket connects to, and whether it looks a name up as IPv6."""

    endpoint: str
    ipv6: bool


def routes_to(address: str) -> list[HostRoute]:
    """The routes to try: one for a numeric address, and for a host name IPv4 and then IPv6."""
    if not address.startswith("tcp://"):
        return [HostRoute(address, False)]
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if "[" in host or is_numeric(host):
        return [HostRoute(address, "[" in host)]
    if host.lower() == "localhost":  # many hosts files lack its IPv6 address, and DNS should not be asked
        return [HostRoute(address, False), HostRoute(f"tcp://[::1]:{port}", True)]
    return [HostRoute(address, False), HostRoute(address, True)]


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_interface(host: str) -> bool:
    """Whether `host` is an interface's name, such as eth0 or its alias eth0:1, or the `*` that stands for all."""
    if is_numeric(host) or "[" in host:
        return False
    return host == "*" or host.partition(":")[0] in (name for _, name in socket.if_nameindex())


def local_addresses(host: str) -> list[str]:
    """The addresses of `host` that can be listened on here, IPv4 first. Raises `OSError` if there is none."""
    if is_numeric(host.partition("%")[0]):
        return [host]
    found = []
    for family, _, _, _, place in sorted(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM), key=lambda row: row[0]):
        try:
            with socket.socket(family) as trial:
                trial.bind(place)
        except OSError:
            continue
        found.append(socket.getnameinfo(place, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0])
    if not found:
        raise OSError(errno.EADDRNOTAVAIL, f"{host} is not this host")
    return list(dict.fromkeys(found))


def refuses(address: str, timeout: float) -> bool:
    """True only if it is certain, within `timeout` seconds, that nothing listens at `address`.

    ZeroMQ hides that: it queues messages and keeps connecting.
    """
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
