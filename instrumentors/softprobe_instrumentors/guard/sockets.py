"""Python's own sockets: their audit events, and wrappers for what has no event or one that comes too late."""

import contextlib
import errno
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.guard.addresses import check_connection, check_lookup, learn_name, note_served
from softprobe_instrumentors.guard.socket_files import bind_to_file
from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before, is_called_from
from softprobe_otel._util import is_unobserved
from softprobe_otel.episodes import open_scope, owning_replay_id, running
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.guard import Address, allow, internet_address, is_filter_active, unix_address
from softprobe_otel.instrumentor import Category, unobserved

# Where a write on each open socket goes. None stands for a socket whose writes are not the guard's business.
_peers: weakref.WeakKeyDictionary[Any, Address | None] = weakref.WeakKeyDictionary()
_listening: set[int] = set()  # ports that were found to have a server, which each of its connections would ask about
_TLS_GOODBYE = "asyncio.sslproto._do_shutdown"
# A taped client also writes between its calls, to acknowledge data or to say goodbye.
_HOUSEKEEPING = ("httpcore", _TLS_GOODBYE)


def address_on(sock: Any, address: Any) -> Address | None:
    """Return where a socket address leads, or None for the kernel and for one that the socket will reject."""
    import _socket

    if sock.family in (_socket.AF_INET, _socket.AF_INET6):
        is_pair = isinstance(address, tuple) and len(address) >= 2
        return internet_address(*address[:2], is_datagram=sock.type == _socket.SOCK_DGRAM) if is_pair else None
    if sock.family == getattr(_socket, "AF_UNIX", None):
        is_path = isinstance(address, str | bytes | bytearray | memoryview | os.PathLike) and address
        return unix_address(address) if is_path else None
    return None if address is None or sock.family == getattr(_socket, "AF_NETLINK", None) else Address(repr(address))


def _sending_to(sock: Any, address: Any) -> None:
    if target := address_on(sock, address):
        check_connection(target)


def _then_allowed(check: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Return an audit handler that runs `check`, and then allowlists the socket for the system call that follows."""

    def checked(sock: Any, address: Any) -> None:
        check(sock, address)
        if address is not None:
            allow("socket", sock.fileno())

    return checked


def _connecting(sock: Any, address: Any = None, *_: Any, **__: Any) -> None:
    try:
        _sending_to(sock, address)
    except ReplayMissError:
        sock.close()  # callers such as create_connection only do so after an OSError
        raise


def _connect(wrapped: Any, sock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Given a name, `connect` resolves it before it raises its event."""
    _connecting(sock, *args)
    if args:
        note_outgoing(sock, sock, args[0])
    while is_filter_active():
        # A signal can break the call off before the supervisor has heard of it, which Python takes for one in progress.
        try:
            code = wrapped(*args, **kwargs)
        except InterruptedError as error:
            if (code := error.errno) != errno.EINTR:
                raise
        if code != errno.EINTR and (code or not _is_untouched(sock)):
            return code
    return wrapped(*args, **kwargs)


def note_outgoing(connection: Any, sock: Any, address: Any) -> None:
    """Remember a connection's peer, which spares its first write a search of all this machine's sockets."""
    _peers[connection] = None if _is_for_taped_client() else address_on(sock, address)


def _is_untouched(sock: Any) -> bool:
    """Return whether a stream socket was never connected: `poll` then reports a hang-up, but none by a peer."""
    import select

    (state := select.poll()).register(sock, select.POLLRDHUP)
    return [events for _, events in state.poll(0)] == [select.POLLHUP]


def _is_for_taped_client() -> bool:
    call = getattr(open_scope(), "call", None)
    return is_unobserved() or (call is not None and call.category in (Category.HTTP_CLIENT, Category.MCP_CALL))


def _write(wrapped: Any, sock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if peer := peer_to_check(sock, sock):
        check_connection(peer)
    return wrapped(*args, **kwargs)


def peer_to_check(connection: Any, sock: Any) -> Address | None:
    """Return the address to check before a write, or None. A pooled connection may be older than the episode."""
    if not running and owning_replay_id.get() is not None:  # work that a replay left behind, whose client is not taped
        return None if is_called_from(_TLS_GOODBYE) else _peer_of(sock)
    try:
        peer = _peers[connection]
    except KeyError:
        peer = _peers[connection] = _peer_of(sock)
    if peer is not None and (_is_for_taped_client() or is_called_from(*_HOUSEKEEPING)):
        peer = _peers[connection] = None
    return peer


def _peer_of(sock: Any) -> Address | None:
    """Return the far end of an outgoing connection, or None for a socket pair or an accepted connection."""
    if _is_for_taped_client():
        return None
    try:
        peer, own = address_on(sock, sock.getpeername()), sock.getsockname()
    except OSError:
        return None
    if peer is None or (isinstance(own, tuple) and _may_be_listening(own[1])):
        return None
    return peer


def _may_be_listening(port: int) -> bool:
    """Return whether anything on this machine listens at a port; without /proc, whether this process does."""
    if port in _listening:
        return True
    tables = []
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), unobserved(), open(path, "rb") as table:
            tables.append(table.read())
    if re.search(rb":%04X 0+:0000 0A " % port, b"".join(tables)):
        _listening.add(port)
    return port in _listening if tables else _listens_itself(port)


def _listens_itself(port: int) -> bool:
    with unobserved():
        import psutil

        try:
            sockets = psutil.Process().net_connections("tcp")
        except (OSError, psutil.Error):
            return True
    return any(own.status == psutil.CONN_LISTEN and own.laddr[1] == port for own in sockets)


def _accept(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    accepted = wrapped(*args, **kwargs)
    _peers[accepted[0]] = None
    return accepted


def _serve(wrapped: Any, sock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    note_serving(sock)
    return result


def _bind(wrapped: Any, sock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Bind a socket.

    Only a datagram socket serves from then on: programs bind a stream one just to find a free port.
    """
    if args and (address := address_on(sock, args[0])) and address.host.startswith("/"):
        bind_to_file(wrapped, sock, *args)
    else:
        wrapped(*args, **kwargs)
    if sock.type == sys.modules["_socket"].SOCK_DGRAM:
        note_serving(sock)


def note_serving(sock: Any) -> None:
    """Record that the program listens on this socket."""
    if address := address_on(sock, sock.getsockname()):
        note_served(address)


def _learning(numbers_in: Callable[[Any], list[Any]]) -> Any:
    def look_up(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = wrapped(*args, **kwargs)
        learn_name(args[0] if args else kwargs.get("host"), numbers_in(found))
        return found

    return look_up


def _looking_up(_: Any, host: Any = None, port: Any = None, *__: Any, **___: Any) -> None:
    check_lookup(internet_address(host, port), "asyncio")


def _patch_socket(wrap: Wrap, socket: Any) -> None:
    for name in ("connect", "connect_ex"):
        wrap(socket.socket, name, _connect)
    for name in ("send", "sendall", "sendmsg", "sendfile"):
        if hasattr(socket.socket, name):
            wrap(socket.socket, name, _write)
    wrap(socket.socket, "sendto", before(lambda sock, *args: _sending_to(sock, args[-1]) if args[1:] else None))
    wrap(socket.socket, "accept", _accept)
    wrap(socket.socket, "listen", _serve)
    wrap(socket.socket, "bind", _bind)
    wrap(socket._socket, "getaddrinfo", _learning(lambda found: [each[4][0] for each in found]))
    wrap(socket, "gethostbyname", _learning(lambda found: [found]))
    wrap(socket, "gethostbyname_ex", _learning(lambda found: found[2]))


def _patch_ssl(wrap: Wrap, ssl: Any) -> None:
    for name in ("send", "write"):  # `sendall` calls the first
        wrap(ssl.SSLSocket, name, _write)
    wrap(ssl.SSLSocket, "accept", _accept)


def _patch_asyncio(wrap: Wrap, events: Any) -> None:
    """The lookup itself runs in a thread, whose stack names neither the library nor the call site."""
    wrap(events.BaseEventLoop, "getaddrinfo", before(_looking_up))


EVENTS: dict[str, Callable[..., None]] = {
    "socket.connect": _then_allowed(_connecting),
    "socket.sendto": _then_allowed(_sending_to),
    "socket.sendmsg": _then_allowed(_sending_to),
    "socket.getaddrinfo": lambda host, port, *_: check_lookup(internet_address(host, port)),
    "socket.gethostbyname": lambda host: check_lookup(internet_address(host)),
    "socket.gethostbyaddr": lambda host: check_lookup(internet_address(host), is_reverse=True),
    "socket.getnameinfo": lambda address: check_lookup(internet_address(address[0]), is_reverse=True),
}
PATCHERS: dict[str, Patcher] = {"socket": _patch_socket, "ssl": _patch_ssl, "asyncio.base_events": _patch_asyncio}
