"""What a server is called, and what tells it from another, with none of its credentials."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from softprobe_instrumentors.mcp.auth import ACCOUNT, direct_credentials, identity_of
from softprobe_instrumentors.mcp.stored_tokens import StoredTokens
from softprobe_otel.http import HttpRequest, describe_request
from softprobe_otel.instrumentor import Episode
from softprobe_otel.redaction import (
    MARK,
    Secrecy,
    hides_variable,
    is_distinctive,
    is_secret_variable,
    placeholders_in_header,
    placeholders_in_value,
    secrecy,
)

_RUNNER = re.compile(
    r"<python>|(python|pypy)[\d.]*|node|npx|bunx?|deno|tsx|uvx?|pipx|poetry|pnpm|yarn|npm|docker|podman"
)
_RUNNER_VERBS = frozenset({"run", "tool", "exec", "dlx", "x", "fastmcp", "mcp"})
_RUNNER_OPTIONS_WITH_VALUE = frozenset(
    "-c -e -p -v -w -W -X --directory --env --env-file --from --mount --name --network --package --project "  # noqa: SIM905
    "--python --volume --with".split()
)
_SAYS_NOTHING = frozenset({"", ".", "..", "__main__", "app", "bin", "build", "dist", "index", "main", "server", "src"})
_NAMED_VALUE = re.compile(r"(-{0,2}([A-Za-z][\w.-]*)(?:=|:\s*))(?!//)(.+)", re.DOTALL)
_TOKEN = re.compile(r"(?<![\w.-])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])(?=[\w-]*[A-Za-z0-9]{12})[\w-]{16,}(?![\w-])")


class Server:
    """Identifies an MCP server by `opened_with`, the named arguments of its transport."""

    def __init__(self, opened_with: Mapping[str, Any]) -> None:
        self._opened_with = opened_with
        self._process = opened_with.get("server")
        self._client = opened_with.get("http_client")
        self._known: tuple[Episode, object, str, dict[str, Any]] | None = None
        # A client's headers may be changed while it is open; its cookies are the server's own doing.
        auth = opened_with.get("auth") or getattr(self._client, "auth", None)
        self._identity, self._credentials = identity_of(auth), direct_credentials(auth)
        self.stored_tokens = StoredTokens(auth)
        self._identity |= self.stored_tokens.identity(self._identity)

    def placeholders(self) -> Iterator[str]:
        """Yield the placeholders that the server would be given if it were really started or reached."""
        process = [self._process.args, self._process.env] if self._process else []
        yield from placeholders_in_value([*process, str(self._opened_with.get("url")), self._identity])
        headers = self._client.headers if self._client is not None else self._opened_with.get("headers") or {}
        for value in headers.values():
            yield from placeholders_in_header(str(value))

    def identify(self, episode: Episode, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the server's name, and the request that sends it these params."""
        headers = self._client.headers.raw if self._client is not None else None
        if self._known is None or self._known[0] is not episode or self._known[1] != headers:
            episode.redactor.secrets.refresh()
            found = self._by_command(episode) if self._process else self._by_url(episode, headers)
            self._known = (episode, headers, *found)
        *_, name, identity = self._known
        # Variables stand among the params so that `--ignore 'json:$env.NAME'` can reach them.
        return name, {**identity, "params": {**params, **identity.get("params", {})}}

    def hide_url(self, episode: Episode, text: str) -> str:
        """Mask the tokens of the server's URL in an error's text. Such a URL may itself be the credential."""
        for token in _TOKEN.findall(str(self._opened_with.get("url", ""))):
            text = text.replace(token, episode.redactor.mask_here(token))
        return text

    def _by_command(self, episode: Episode) -> tuple[str, dict[str, Any]]:
        process: Any = self._process
        command = _portable(process.command)
        variables = dict(_variables(episode, command, process.env or {}))
        words = [episode.keys.name(command), *_arguments(episode, command, process.args)]
        identity: dict[str, Any] = {"command": words, "params": {"$env": variables}}
        if process.cwd is not None:
            identity["cwd"] = os.fspath(process.cwd)
        return _name_in(words), identity

    def _by_url(self, episode: Episode, raw_headers: list[tuple[bytes, bytes]] | None) -> tuple[str, dict[str, Any]]:
        url = urlsplit(str(self._opened_with["url"]))
        given = [*(self._opened_with.get("headers") or {}).items()]
        headers = raw_headers or [(_as_bytes(name), _as_bytes(value)) for name, value in given]
        path = _TOKEN.sub(
            lambda token: episode.redactor.secrets.mask_reversibly(token[0]), quote(url.path, safe="/%:@")
        )
        target = f"{path}?{url.query}" if url.query else path
        tls = getattr(getattr(getattr(self._client, "_transport", None), "_pool", None), "_ssl_context", None)
        call = describe_request(
            episode, HttpRequest("POST", url.scheme, url.hostname or "", url.port, target, headers, tls=tls), b""
        )
        identity = {part: value for part, value in call.request.items() if part != "method"}
        auth = self._identity if episode.redactor.secrets.known.key_version else self._credentials
        if auth := auth | ({"password": url.password} if url.password else {}):
            identity["auth"] = {name: _auth_value(episode, call.scope, name, value) for name, value in auth.items()}
        if url.username:
            identity["user"] = episode.redactor.mask_here(url.username)
        return call.scope, identity


def _auth_value(episode: Episode, scope: str, name: str, value: str) -> str:
    """Return an account's name as it is, a credential as its placeholder, and anything else as a fingerprint."""
    if secrecy(name) is not Secrecy.NONE:
        return episode.redactor.for_request_credential(scope, name, value)
    shown = episode.keys.name(value)
    return shown if ACCOUNT.fullmatch(name) or name == "function" else episode.redactor.mask_here(shown)


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


def _portable(command: str) -> str:
    """Return a command without the folder that it is installed in, which differs between machines."""
    folder, program = os.path.split(command)
    installed = folder in (os.path.dirname(sys.executable), *os.get_exec_path())
    return program if installed and command != sys.executable else command


def _variables(episode: Episode, scope: str, given: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the variables that the program chose for this server, and not those that describe the machine."""
    is_copy = 2 * len(given.keys() & os.environ.keys()) > len(os.environ) and "PATH" in given
    inherited_anyway = sys.modules["mcp.client.stdio"].DEFAULT_INHERITED_ENV_VARS
    for name, value in sorted(given.items()):
        passed_on = os.environ.get(name) == value
        if not value or (passed_on and (is_copy or name in inherited_anyway or os.path.isabs(value))):
            continue
        if hides_variable(episode.redactor.secrets.redact, name, value):
            yield name, episode.redactor.for_request_credential(scope, name, value)
        else:  # a name such as NOTION or DATABASE does not say whether it holds a credential
            _withhold_tokens(episode, value)
            shown = episode.keys.name(value)
            yield name, episode.redactor.mask_here(shown) if is_distinctive(shown) else shown


def _arguments(episode: Episode, scope: str, arguments: list[str]) -> Iterator[str]:
    option = ""
    for argument in arguments:
        if not argument.startswith("-") and _is_secret(option, argument):
            yield episode.redactor.for_request_credential(scope, option, argument)
        else:
            yield _one_argument(episode, scope, argument)
        option = argument.lstrip("-") if argument.startswith("-") and "=" not in argument else ""


def _one_argument(episode: Episode, scope: str, argument: str) -> str:
    """Mask one argument. `--token=VALUE`, `NAME=VALUE` and `Header: VALUE` name what they hold, and may nest."""
    if named := _NAMED_VALUE.fullmatch(argument):
        lead, name, value = named.groups()
        secret = _is_secret(name, value)
        return lead + (
            episode.redactor.for_request_credential(scope, name, value)
            if secret
            else _one_argument(episode, scope, value)
        )
    _withhold_tokens(episode, argument)
    shown = episode.keys.name(argument)
    if MARK in shown or ("/" in shown and "://" not in shown):
        return shown
    return _TOKEN.sub(lambda token: episode.redactor.mask_here(token[0]), shown)


def _withhold_tokens(episode: Episode, text: str) -> None:
    """Hide the tokens in `text` wherever the server echoes them. The parts of a file's path are no tokens."""
    episode.keys.name(text)  # what is a credential for certain is learnt as one first
    for token in _TOKEN.findall(text) if "/" not in text or "://" in text or "{" in text else ():
        episode.redactor.secrets.mask_reversibly(token)


def _is_secret(name: str, value: str) -> bool:
    return secrecy(name) is Secrecy.CERTAIN or is_secret_variable(name, value)


def _name_in(words: list[str]) -> str:
    """Return the script, module, package or image that a command line runs."""
    program, *rest = words
    if _RUNNER.fullmatch(os.path.basename(program)):
        previous = ""
        for word in rest:
            skipped = word.startswith("-") or previous in _RUNNER_OPTIONS_WITH_VALUE or word in _RUNNER_VERBS
            if not skipped and not _RUNNER.fullmatch(word):
                program = word
                break
            previous = word
    *folders, file = re.split(r"[/\\]", program)
    stem = re.sub(r"(?<=.)(@|==|:).*|\.(py|[cm]?js|ts|exe|sh)$", "", file)
    names = [name for name in (stem, *reversed(folders)) if name not in _SAYS_NOTHING]
    name = names[0] if names and not names[0].startswith("<") else stem
    return re.sub(r"\s+", "_", name.strip("<>")) or "server"
