"""hmac, cryptography and ssl: sees what the program signs and verifies, and which TLS files it loads."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel._util import Unlocked, is_unobserved, set_special_method
from softprobe_otel.episodes import open_scope, running
from softprobe_otel.http import forget_certificates, load_tls_file
from softprobe_otel.instrumentor import Episode, Function, Instrumentor
from softprobe_otel.redaction import forget_signatures, note_signature, signing_of, verdict

Arguments = tuple[Any, ...]

_ALGORITHMS = {"rsa": "RSA", "ec": "EC", "ed25519": "Ed25519", "ed448": "Ed448"}
_NATIVE = "cryptography.hazmat.bindings._rust"
_OPEN_HMACS = 1024

_hmacs: OrderedDict[int, tuple[bytes, object]] = OrderedDict()  # an HMAC object keeps neither its key nor its message


class LoginsInstrumentor(Instrumentor):
    """Watches signatures and client certificates. It tapes no call of its own."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for `hmac`, `ssl` and cryptography's native module."""
        return {"hmac": self._patch_hmac, "ssl": self._patch_ssl, _NATIVE: self._patch_cryptography}

    def _patch_hmac(self, hmac: Any) -> None:
        self.on_removal(forget_signatures)
        self.on_removal(_hmacs.clear)
        self.wrap(hmac.HMAC, "__init__", _hmac_begun)
        self.wrap(hmac.HMAC, "copy", _hmac_copied)
        self.wrap(hmac.HMAC, "digest", _hmac_finished)
        self.wrap(hmac.HMAC, "hexdigest", _hmac_finished)
        self.wrap(hmac, "digest", _hmac_at_once)
        self.wrap(hmac, "compare_digest", _compare_digest)

    def _patch_ssl(self, ssl: Any) -> None:
        self.on_removal(forget_certificates)
        self.wrap(ssl.SSLContext, "load_cert_chain", functools.partial(_load, "certfile"))
        self.wrap(ssl.SSLContext, "load_verify_locations", functools.partial(_load, "cafile"))

    def _patch_cryptography(self, module: Any) -> None:
        """Before cryptography 42 the key classes were not native, and their signatures go unseen."""
        native = getattr(module, "openssl", None)
        for module, prefix in _ALGORITHMS.items():
            for side, name, replace in (("Private", "sign", _noting), ("Public", "verify", _verifying)):
                if kind := getattr(getattr(native, module, None), f"{prefix}{side}Key", None):
                    self._replace_native(kind, name, replace)
        if kind := getattr(getattr(native, "hmac", None), "HMAC", None):
            self.on_removal(functools.partial(set_special_method, kind, "__init__", kind.__init__))
            set_special_method(kind, "__init__", _native_hmac_begun)
            for name, wrapping in (("update", _updating), ("finalize", _finalizing), ("verify", _verifying_hmac)):
                self._replace_native(kind, name, wrapping)

    def _replace_native(self, kind: type, name: str, replace: Callable[[Function], Function]) -> None:
        original = getattr(kind, name)
        setattr(Unlocked(kind), name, functools.wraps(original)(replace(original)))
        self.on_removal(functools.partial(setattr, Unlocked(kind), name, original))


def _episode() -> Episode | None:
    """Return the episode whose tape knows of this work, beneath a live call too. Unlike a call, it is never refused."""
    scope = open_scope()
    episode = scope.episode if scope is not None else running[0] if len(running) == 1 else None
    return episode if episode is not None and not is_unobserved() and episode.has_tape else None


def _key_and_message(key: Any, msg: object = None, *_: object, **__: object) -> tuple[bytes, object]:
    return bytes(key), msg if isinstance(msg, bytes) and msg.startswith(b"eyJ") else None


def _hmac_begun(wrapped: Any, instance: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    _keep(instance, _key_and_message(*args, **kwargs))


def _hmac_copied(wrapped: Any, instance: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    copy = wrapped(*args, **kwargs)
    _keep(copy, _hmacs.get(id(instance), (b"", None)))
    return copy


def _keep(instance: Any, given: tuple[bytes, object]) -> None:
    _hmacs.pop(id(instance), None)
    _hmacs[id(instance)] = given
    if len(_hmacs) > _OPEN_HMACS:
        _hmacs.popitem(last=False)


def _hmac_finished(wrapped: Any, instance: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    digest = wrapped(*args, **kwargs)
    key, message = _hmacs.get(id(instance), (b"", None))
    note_signature(bytes.fromhex(digest) if isinstance(digest, str) else digest, key, message, is_hmac=True)
    return digest


def _hmac_at_once(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    digest = wrapped(*args, **kwargs)
    note_signature(digest, *_key_and_message(*args, **kwargs), is_hmac=True)
    return digest


def _compare_digest(wrapped: Any, _: Any, args: Arguments, kwargs: dict[str, Any]) -> bool:
    is_equal: bool = wrapped(*args, **kwargs)
    for given, computed in (args, args[::-1]) if all(isinstance(one, bytes) for one in args) else ():
        if (signing := signing_of(computed)) and signing.message:
            return _verdict(signing.key, signing.message, given, is_hmac=True, is_valid=is_equal)
    return is_equal


def _native_hmac_begun(instance: Any, key: Any, *_: object, **__: object) -> None:
    _keep(instance, (bytes(key), None))


def _updating(update: Function) -> Function:
    def update_and_keep(instance: Any, data: Any) -> None:
        update(instance, data)
        _keep(instance, _key_and_message(_hmacs.get(id(instance), (b"",))[0], data))

    return update_and_keep


def _finalizing(finalize: Function) -> Function:
    return lambda instance: _hmac_finished(finalize, instance, (instance,), {})


def _verifying_hmac(verify: Function) -> Function:
    def verify_or_recall(instance: Any, signature: Any) -> None:
        key, message = _hmacs.get(id(instance), (b"", None))
        _checked(
            lambda: verify(instance, signature),
            lambda is_valid: _verdict(key, message, signature, is_hmac=True, is_valid=is_valid),
        )

    return verify_or_recall


def _checked(verify: Callable[[], None], counts_as_valid: Callable[[bool], bool]) -> None:
    from cryptography.exceptions import InvalidSignature

    try:
        verify()
    except InvalidSignature:
        if not counts_as_valid(False):
            raise
    else:
        counts_as_valid(True)


def _verdict(key: bytes, message: object, signature: bytes, *, is_hmac: bool, is_valid: bool) -> bool:
    if not isinstance(message, bytes) or not message or (episode := _episode()) is None:
        return is_valid
    return verdict(episode.redactor.secrets, key, message, bytes(signature), is_hmac=is_hmac, is_valid=is_valid)


def _noting(sign: Function) -> Function:
    def sign_and_note(key: Any, *args: Any, **kwargs: Any) -> Any:
        signature = sign(key, *args, **kwargs)
        if hasattr(key, "private_bytes_raw"):
            secret = int.from_bytes(key.private_bytes_raw())
        else:
            numbers = key.private_numbers()
            secret = numbers.p if hasattr(numbers, "p") else numbers.private_value
        note_signature(signature, b"%x" % secret, None, is_hmac=False)
        return signature

    return sign_and_note


def _verifying(verify: Function) -> Function:
    def verify_or_recall(key: Any, signature: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        _checked(
            lambda: verify(key, signature, data, *args, **kwargs),
            lambda is_valid: _counts_as_valid(key, signature, data, is_valid=is_valid),
        )

    return verify_or_recall


def _counts_as_valid(key: Any, signature: Any, data: Any, *, is_valid: bool) -> bool:
    if not isinstance(data, bytes) or not data.startswith(b"eyJ"):
        return is_valid
    from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    if hasattr(key, "curve"):  # a JWT has the two numbers side by side, where cryptography has DER
        try:
            signature = b"".join(one.to_bytes((key.key_size + 7) // 8) for one in decode_dss_signature(signature))
        except (ValueError, OverflowError):
            return is_valid
    public = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return _verdict(public, data, signature, is_hmac=False, is_valid=is_valid)


def _load(parameter: str, wrapped: Any, context: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
    path, is_own = args[0] if args else kwargs.get(parameter), parameter == "certfile"
    load = functools.partial(wrapped, *args, **kwargs)
    episode = _episode()
    is_live = episode is not None and open_scope() not in (None, episode)  # which needs the real files
    try:
        if episode is None or is_live or not (isinstance(path, str | bytes) or hasattr(path, "__fspath__")):
            load()
        else:
            load_tls_file(episode, context, path, load, is_own=is_own)
    finally:
        if is_own:
            forget_certificates(context)
