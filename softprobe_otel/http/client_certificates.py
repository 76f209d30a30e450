"""Finds out which client certificate a request presents, and loads TLS files that a replaying machine lacks."""

from __future__ import annotations

import contextlib
import hashlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from softprobe_otel._util import der
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.redaction.placeholders import placeholder
from softprobe_otel.tape.format import Setup

_COMMON_NAME, _ALTERNATIVE_NAMES = b"\x55\x04\x03", b"\x55\x1d\x11"
_TEXT_NAMES = (0x81, 0x82, 0x86)  # an e-mail address, a DNS name and a URI
_NOT_LOADED = "_softprobe_not_loaded"  # on a context: the holder and the file of a certificate whose key is absent

_holders: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def holder_of(episode: Episode, source: Any) -> str:
    """Return the fingerprint and names of the certificate in a file or an SSLContext, or nothing if it has none."""
    if isinstance(source, str | bytes | os.PathLike):
        return _in_file(episode, source)
    context = getattr(source, "_ctx", source)  # as truststore wraps one
    if not hasattr(context, "wrap_bio"):
        return ""
    if not_loaded := getattr(context, _NOT_LOADED, None):
        return str(not_loaded[0])
    if (holder := _holders.get(context)) is None:
        holder = _holders[context] = _describe(_presented_by(context))
    return holder


def absent_keys(source: Any) -> list[str]:
    """Return a placeholder for the key that an SSLContext was replayed without, if it was."""
    not_loaded = getattr(getattr(source, "_ctx", source), _NOT_LOADED, None)
    return [placeholder("key_of", os.path.basename(not_loaded[1]))] if not_loaded else []


def forget_certificates(context: Any = None) -> None:
    """Forget which certificate a context has, or those of all contexts."""
    _holders.clear() if context is None else _holders.pop(context, None)


def load_tls_file(episode: Episode, context: Any, path: Any, load: Callable[[], None], *, is_own: bool) -> None:
    """Call `load`, which reads trusted certificates or, if `is_own`, a client certificate and its key.

    A replay makes no connection, so it does without files that the recording could load and this machine cannot.
    """
    name = _portable(episode, path)
    try:
        load()
    except OSError:
        if episode.mode != "replay" or name not in episode.tape.setup.certificates:
            raise
        if is_own:
            setattr(context, _NOT_LOADED, (_in_file(episode, path), name))
        return
    if is_own:
        vars(context).pop(_NOT_LOADED, None)
        _in_file(episode, path)
    if episode.recorder and "site-packages" not in name:
        episode.recorder.remember(Setup(certificates={name: []}))


def _portable(episode: Episode, path: Any) -> str:
    name = episode.keys.name(os.path.abspath(os.fsdecode(path)))
    folders = {"<tmp>": os.environ.get("TMPDIR") or "/tmp", "<home>": os.path.expanduser("~")}
    for stand_in, folder in sorted(folders.items(), key=lambda item: -len(item[1])):
        if name.startswith(folder := folder.rstrip(os.sep) + os.sep):
            return os.path.join(stand_in, name.removeprefix(folder))
    return name


def _in_file(episode: Episode, path: Any) -> str:
    """Read the real file. On replay the tape answers for one that is absent."""
    name, absolute = _portable(episode, path), os.path.abspath(path)
    recorded = episode.tape.setup.certificates.get(name, []) if episode.mode == "replay" else []
    with unobserved():
        holder = _read(absolute)
    if not holder and recorded:
        holder = recorded[0] if len(recorded) == 1 else _read(absolute)  # the program itself has rewritten it
    if holder and episode.recorder:
        episode.recorder.remember(Setup(certificates={name: [holder]}))
    return holder


def _read(path: Any) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # a pipe could be read only once
            with open(path, encoding="latin-1") as file:
                return _describe(der.from_pem(file.read(), "CERTIFICATE"))
    return ""


def _presented_by(context: Any) -> bytes | None:
    """Return a context's certificate. `ssl` has no getter, so the context plays the server of a handshake in memory."""
    import ssl

    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    client = trusting.wrap_bio(to_client, to_server)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).wrap_bio(to_server, to_client, server_side=True)
    try:
        server.context = context
        for side in (client, server, client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.getpeercert(binary_form=True)
    except (OSError, ValueError, TypeError):
        return None


def _describe(certificate: bytes | None) -> str:
    if not certificate:
        return ""
    names = []
    with contextlib.suppress(IndexError):
        fields = list(der.items(der.contents(der.contents(certificate)[0])[0]))
        subject = [content for tag, content in fields if tag == der.SEQUENCE][3]
        attributes = (der.contents(pair) for group in der.contents(subject) for pair in der.contents(group))
        names = [attribute[1] for attribute in attributes if attribute[0] == _COMMON_NAME]
        for extension in (one for tag, all_ in fields if tag == 0xA3 for one in der.contents(der.contents(all_)[0])):
            if (parts := der.contents(extension))[0] == _ALTERNATIVE_NAMES:
                names += [name for tag, name in der.items(der.contents(parts[-1])[0]) if tag in _TEXT_NAMES]
    # Salted, since it is treated as a credential, and the usual fingerprint may be ordinary data in an answer.
    fingerprint = hashlib.sha256(b"softprobe certificate " + certificate).hexdigest()[:16]
    return " ".join([fingerprint, *(name.decode(errors="replace") for name in dict.fromkeys(names))])
