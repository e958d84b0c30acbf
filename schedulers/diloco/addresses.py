"""Where the learners are."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from stallscope.core.errors import InputError

from ..training.config import MOST_RANKS

DEFAULT_PORT = 29600

Address = tuple[str, int]


def meet(peers: Sequence[str], rank: int | None) -> tuple[int, list[Address], socket.socket]:
    """This learner's rank, everyone's address, and a UDP socket that is bound to its own.

    Without `peers`, the learners that a launcher such as torchrun started tell each other through its store.
    """
    if not peers and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, rank, size = next(rendezvous("env://"))
        udp = _bound((_facing(_resolve(os.environ["MASTER_ADDR"])[0]), 0))
        store = PrefixStore(f"diloco/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set(str(rank), "{}:{}".format(*udp.getsockname()))
        addresses = [_resolve(store.get(str(other)).decode()) for other in range(size)]
        if rank:
            store.set(f"read/{rank}", "")
        else:  # it may host the store
            store.wait([f"read/{other}" for other in range(1, size)])
        return rank, addresses, udp
    if not peers:
        udp = _bound(("127.0.0.1", 0))
        return 0, [udp.getsockname()], udp
    rank, addresses = find(peers, rank)
    return rank, addresses, _bound(addresses[rank])


def find(peers: Sequence[str], rank: int | None) -> tuple[int, list[Address]]:
    """The rank is the one given, or RANK, or that of the only address that is this machine's."""
    if isinstance(peers, str) or len(peers) > MOST_RANKS:
        raise InputError(f"peers must be a list of at most {MOST_RANKS} addresses")
    addresses = [_resolve(peer) for peer in peers]
    if len(set(addresses)) < len(addresses):
        raise InputError(f"two of the peers are the same address: {', '.join(peers)}")
    if rank is None and os.environ.get("RANK", "").isdecimal():
        rank = int(os.environ["RANK"])
    if rank is None:
        own = [number for number, (host, _) in enumerate(addresses) if _is_loopback(host) or interface(host)]
        if len(own) != 1:
            raise InputError(f"{len(own)} of the peers are this machine, so say which rank this is")
        rank = own[0]
    if not 0 <= rank < len(addresses):
        raise InputError(f"the rank must be from 0 to {len(addresses) - 1}, and is {rank}")
    # Debian gives a machine's own name a loopback address.
    if _is_loopback(addresses[rank][0]) and (far := [host for host, _ in addresses if not _is_loopback(host)]):
        addresses[rank] = (_facing(far[0]), addresses[rank][1])
    return rank, addresses


def interface(host: str) -> str | None:
    """The one that has this address."""
    if _is_loopback(host):
        return "lo"
    return next((name for name, own in psutil.net_if_addrs().items() if any(a.address == host for a in own)), None)


def _resolve(peer: str) -> Address:
    host, colon, port = peer.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port) < 1 << 16)):
        raise InputError(f"{peer!r} is not a host name or IPv4 address with an optional port, such as attic:29600")
    try:
        return socket.gethostbyname(host), int(port or DEFAULT_PORT)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot find the address of {host!r}: {error}") from error


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _facing(host: str) -> str:
    """This machine's address on the way to `host`. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, DEFAULT_PORT))
        except OSError as error:
            raise InputError(f"no way to {host}: {error.strerror}") from error
        return str(probe.getsockname()[0])


def _bound(address: Address) -> socket.socket:
    udp = socket.socket(type=socket.SOCK_DGRAM)
    try:
        udp.bind(address)
    except OSError as error:
        udp.close()
        raise InputError("cannot listen on {}:{}: {}".format(*address, error.strerror)) from error
    return udp
