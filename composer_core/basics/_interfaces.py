"""Which network interface a job's sockets use. The user's own choice, in the environment, always stands."""

from __future__ import annotations

import ipaddress
import os
import socket

import torch.distributed as torch_dist

_GLOO = "GLOO_SOCKET_IFNAME"


def use_loopback() -> None:
    """Keep the sockets of a job on one machine off the network."""
    interface = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    for variable in (_GLOO, "NCCL_SOCKET_IFNAME") if interface else ():
        os.environ.setdefault(variable, str(interface))


def use_route_to_master(store: torch_dist.Store | None, rank: int, world_size: int) -> None:
    """Give gloo the interface that reaches the other machines, where its own choice would be loopback.

    gloo listens on the address of the host's name, which Debian and many containers map to 127.x. Machine 0 may then
    reach itself through loopback too, so it learns another machine's address from ``store``. Every rank calls this.
    """
    own = _address_towards(os.environ.get("MASTER_ADDR", ""))
    if store is not None:
        store.set(f"address/{rank}", own)
    if _GLOO in os.environ or _address_of_host():
        return
    if not own and store is not None:
        others = (store.get(f"address/{other}").decode() for other in range(world_size))
        own = _address_towards(next(filter(None, others), ""))
    if own and (interface := _interface_with(own)):
        os.environ[_GLOO] = interface


def _address_of_host() -> str:
    try:
        return _unless_loopback(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return ""


def _address_towards(host: str) -> str:
    """Return this machine's address on its route to ``host``, or nothing if that is loopback or there is none."""
    try:
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return ""
    for family, kind, _, _, address in routes:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # for UDP this only looks the route up, and sends nothing
                return _unless_loopback(probe.getsockname()[0])
        except OSError:
            continue
    return ""


def _unless_loopback(address: object) -> str:
    return "" if ipaddress.ip_address(str(address)).is_loopback else str(address)


def _interface_with(address: str) -> str | None:
    import psutil  # only here, since few jobs get this far

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, owned in interfaces if any(one.address == address for one in owned)), None)
