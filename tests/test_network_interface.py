"""Which interface gloo is given on several machines. The machines are made up, and no socket is opened."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

from composer_core.basics import _interfaces

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "192.0.2.7"}


class Probe:
    def __init__(self, *kind):
        self.peer = ""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return None

    def connect(self, address):
        self.peer = address[0]

    def getsockname(self):
        return INTERFACES["lo" if self.peer.startswith("127.") else "ens5"], 0


@pytest.mark.parametrize(
    ("host", "master", "other", "chosen", "expected"),
    [
        ("127.0.1.1", "192.0.2.1", "", None, "ens5"),
        (None, "192.0.2.1", "", None, "ens5"),
        ("127.0.1.1", "here", "192.0.2.8", None, "ens5"),
        ("127.0.1.1", "here", "", None, None),
        ("192.0.2.7", "192.0.2.1", "", None, None),
        ("127.0.1.1", "192.0.2.1", "", "ib0", "ib0"),
    ],
    ids=["loopback name", "no name", "the master itself", "one machine", "sound name", "the user's choice"],
)
def test_gloo_gets_the_route_to_the_others_where_it_would_take_loopback(
    monkeypatch, host, master, other, chosen, expected
):
    def resolve(name, port, type):
        if (address := host if name == "here" else name) is None:
            raise socket.gaierror
        return [(socket.AF_INET, type, 0, "", (address, port))]

    network = SimpleNamespace(**vars(socket) | {"socket": Probe, "getaddrinfo": resolve, "gethostname": lambda: "here"})
    monkeypatch.setattr(_interfaces, "socket", network)
    addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": master} | ({"GLOO_SOCKET_IFNAME": chosen} if chosen else {}))
    store = torch.distributed.HashStore()
    store.set("address/1", other)
    _interfaces.use_route_to_master(store, 0, 2)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    assert store.get("address/0") == (b"" if master == "here" else b"192.0.2.7")
