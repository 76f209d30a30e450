"""Libraries that connect from native code, and so raise no audit event."""

import functools
import importlib.util
import os
import re
import sys
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from softprobe_instrumentors.guard.addresses import (
    check_connection,
    check_lookup,
    check_service,
    learn_name,
    note_served,
)
from softprobe_instrumentors.guard.processes import check_process
from softprobe_instrumentors.guard.sockets import address_on, note_outgoing, note_serving, peer_to_check
from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before, guarding_episode
from softprobe_otel._util import Unlocked, calling_frame
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.guard import Address, internet_address, unix_address
from softprobe_otel.instrumentor import Episode, require

_GRPC_PORT = 443
_GRPC_CALLS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")


def _patch_uvloop(wrap: Wrap, uvloop: Any) -> None:
    checks: dict[str, Callable[..., None]] = {
        "create_unix_connection": _unix,
        "create_datagram_endpoint": _udp,
        "sock_connect": _on_socket,
        "subprocess_exec": lambda _, __=None, *argv, **___: check_process(argv, "uvloop"),
        "subprocess_shell": lambda _, __=None, cmd="", **___: check_process(cmd, "uvloop"),
    }
    for name, check in checks.items():
        wrap(uvloop.Loop, name, before(check))
    wrap(Unlocked(uvloop.loop.UDPTransport), "sendto", before(_datagram))
    for name in ("write", "writelines"):
        wrap(Unlocked(uvloop.loop.UVStream), name, before(_writing))
        wrap(Unlocked(uvloop.loop._SSLProtocolTransport), name, before(_writing))
    wrap(uvloop.Loop, "create_connection", _connect)
    wrap(uvloop.Loop, "getaddrinfo", _look_up)
    for name in ("create_server", "create_unix_server"):
        wrap(uvloop.Loop, name, lambda wrapped, _, args, kwargs: _serving(wrapped(*args, **kwargs)))


def _connect(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (address := _tcp(*args, **kwargs)) is None:  # it is given a socket, which may be an accepted one
        return wrapped(*args, **kwargs)
    check_connection(address, "uvloop")
    if episode := guarding_episode():
        episode.state(_ports_reached).add(address.port)
    return _connected(wrapped(*args, **kwargs))


def _tcp(protocol_factory: Any = None, host: Any = None, port: Any = None, **__: Any) -> Address | None:
    return None if host is None and port is None else internet_address(host, port)


async def _connected(connecting: Any) -> Any:
    transport, protocol = await connecting
    if not transport.is_closing() and (peer := transport.get_extra_info("peername")):
        note_outgoing(transport.get_extra_info("ssl_object") or transport, transport.get_extra_info("socket"), peer)
    return transport, protocol


def _ports_reached(_: Episode) -> set[int | None]:
    """Return the ports that uvloop was allowed to reach. It resolves names unseen, so writes are matched by port."""
    return set()


def _unix(_: Any, protocol_factory: Any = None, path: Any = None, **__: Any) -> None:
    if path is not None:
        check_connection(unix_address(path), "uvloop")


def _udp(_: Any, protocol_factory: Any = None, local_addr: Any = None, remote_addr: Any = None, **__: Any) -> None:
    if isinstance(remote_addr, tuple):
        check_connection(internet_address(*remote_addr[:2], is_datagram=True), "uvloop")


def _datagram(transport: Any, data: Any = None, addr: Any = None) -> None:
    if (sock := transport.get_extra_info("socket")) is not None:
        _on_socket(transport, sock, addr or transport.get_extra_info("peername"))


def _writing(transport: Any, *_: Any, **__: Any) -> None:
    if not transport.is_closing() and (sock := transport.get_extra_info("socket")) is not None:
        peer = peer_to_check(transport.get_extra_info("ssl_object") or transport, sock)
        episode = guarding_episode() if peer else None
        if peer and not (episode and peer.port in episode.state(_ports_reached)):
            check_connection(peer, "uvloop")


def _on_socket(_: Any, sock: Any, address: Any) -> None:
    if target := address_on(sock, address):
        check_connection(target, "uvloop")


async def _look_up(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("host", "port"), args, strict=False)) | kwargs
    check_lookup(internet_address(given.get("host"), given.get("port")), "uvloop")
    found = await wrapped(*args, **kwargs)
    learn_name(given.get("host"), [each[4][0] for each in found])
    return found


async def _serving(starting: Coroutine[Any, Any, Any]) -> Any:
    server = await starting
    for sock in server.sockets or ():
        note_serving(sock)
    return server


def _grpc_address(target: str | bytes) -> Address:
    """Return the address in a gRPC target: `host:port`, `dns://resolver/host:port` or `unix:path`."""
    name = os.fsdecode(target)
    if local := re.fullmatch(r"unix(-abstract)?:(?://)?(.*)", name):
        return unix_address("\0" + local[2] if local[1] else local[2])
    name = re.sub(r"^(dns|ipv4|ipv6|xds):(//[^/]*/)?(?!\d+$)", "", name)
    if parts := re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::(\d+))?", name):
        return internet_address(parts[1] or parts[2], parts[3] or _GRPC_PORT)
    return internet_address(name, _GRPC_PORT)


def _find_grpc_channels(module_name: str, _: Wrap, package: Any) -> None:
    """Raise if the private module that the patches wait for has moved, since calls would then go out unchecked."""
    if hasattr(package, "insecure_channel") and importlib.util.find_spec(module_name) is None:
        raise ImportError(f"there is no {module_name}")


def _patch_grpc(wrap: Wrap, module: Any) -> None:
    """Check each call, since a channel connects on first use and may be older than the episode."""
    check = before(lambda caller, *_, **__: check_connection(_grpc_address(caller._target), "grpc"))
    for kind in _GRPC_CALLS:
        require(getattr(module, f"_{kind}MultiCallable"), "_target")
    for name, callable_type in vars(module).items():
        for method in ("__call__", "with_call", "future") if name.endswith("MultiCallable") else ():
            if method in vars(callable_type):
                wrap(callable_type, method, check)
    wrap(module.Channel, "subscribe", check)
    require(module._RPCState, "target")
    wrap(module._common, "serialize", _serialize_for_stream)


def _serialize_for_stream(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Check each message of a stream. A refused one becomes None, on which the stream's thread ends the call."""
    if (sender := calling_frame()) and sender.f_code.co_name == "consume_request_iterator":
        try:
            check_connection(_grpc_address(sender.f_locals["state"].target or ""), "grpc")
        except (ReplayMissError, ConnectionRefusedError):
            return None
    return wrapped(*args, **kwargs)


def _patch_async_grpc(wrap: Wrap, module: Any) -> None:
    targets: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
    begun_in_episode: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def check(caller: Any, *_: Any, **__: Any) -> None:
        channel = (getattr(caller, "_references", None) or [caller])[0]
        target = getattr(channel._channel, "target", None) or targets.get(channel, "unknown-grpc-target")
        check_connection(_grpc_address(target), "grpc")

    def check_stream(stream: Any, *_: Any) -> None:
        """Check a write to a stream that is older than the episode, or that a tool opened."""
        if stream not in begun_in_episode or begun_in_episode[stream] is not guarding_episode():
            check_service("an open stream", "grpc")

    def remember(channel: Any, target: str = "", *_: Any, **__: Any) -> None:
        targets[channel] = target  # older releases do not show it

    def check_if_connecting(channel: Any, try_to_connect: bool = False) -> None:
        if try_to_connect:
            check(channel)

    require(module.Channel, "_channel")
    for kind in _GRPC_CALLS:
        wrap(getattr(module, f"{kind}MultiCallable"), "__call__", before(check))
    calls = sys.modules["grpc.aio._call"]
    for kind in (calls.StreamUnaryCall, calls.StreamStreamCall):
        wrap(kind, "__init__", before(lambda stream, *_, **__: begun_in_episode.update({stream: guarding_episode()})))
        wrap(kind, "_write", before(check_stream))
    wrap(module.Channel, "__init__", before(remember))
    wrap(module.Channel, "get_state", before(check_if_connecting))


def _patch_grpc_server(name: str, wrap: Wrap, module: Any) -> None:
    def add_port(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        port = wrapped(*args, **kwargs)
        address = _grpc_address(args[0] if args else kwargs["address"])
        note_served(address if address.host.startswith(("/", "@")) else address._replace(port=port))
        return port

    for method in ("add_insecure_port", "add_secure_port"):
        wrap(getattr(module, name), method, add_port)


PATCHERS: dict[str, Patcher] = {
    "uvloop": _patch_uvloop,
    "grpc": functools.partial(_find_grpc_channels, "grpc._channel"),
    "grpc.aio": functools.partial(_find_grpc_channels, "grpc.aio._channel"),
    "grpc._channel": _patch_grpc,
    "grpc.aio._channel": _patch_async_grpc,
    "grpc._server": functools.partial(_patch_grpc_server, "_Server"),
    "grpc.aio._server": functools.partial(_patch_grpc_server, "Server"),
}
