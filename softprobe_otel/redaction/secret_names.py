"""Which names and values are taken for credentials. docs/secrets.md lists the same rules."""

import enum
import functools
import re

from softprobe_otel.tape.fields import Fields


class Secrecy(enum.Enum):
    NONE = enum.auto()
    AMBIGUOUS = enum.auto()  # a `token` or a `key` is as often a page cursor or an id
    CERTAIN = enum.auto()


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_PASSWORD = re.compile(r"pass(word|wd|phrase)?(_|$)|pwd$")
_CERTAIN = re.compile(
    r"(password|passwd|passphrase|apikey|authorization"
    r"|(^|_)(client|api|app|consumer|webhook|signing|shared)_?secret"
    r"|(^|_)(api|secret|private|access|subscription|signing|license|master|auth|functions)_?key"
    r"|(^|_)(access|refresh|id|auth|api|session|security|bearer|private|bot|oauth|vault)_?token"
    r"|(^|_)client_assertion|^mcp_session_id|^(set_)?cookie|^x_(amz|goog)_(signature|credential))$"
)
_AMBIGUOUS = re.compile(r"(^|_)(token|key|secret|auth|sig|signature|jwt|credentials?)$")
_ORDINARY = re.compile(
    r"(^|_)(page|next|continuation|cursor|sync|idempotency|sort|partition|row|cache|primary|foreign|routing|object"
    r"|project|s3|range|hash|shard|surrogate|websocket|gpg|eos|bos|pad|unk|sep|cls|mask|stop|max|min|per)_(token|key)$"
    r"|^(has|is|use|needs?|requires?|show|hide|enable|disable|allow|forgot)_(a_)?(password|authorization|auth|api_key)$"
)
# Such a variable names a thing more often than it unlocks one, so its value decides.
_NAMES_A_THING = re.compile(
    r"(^|_)(issue|ticket|feature|flag|experiment|storage|blob|file|bucket|redis|queue|lookup|group|config|message|order"
    r"|item|record|entity|field|column|data|dataset|input|output|index|metric|locale|space|board|state|lock|join|merge"
    r"|id|unique|prompt|model|task|job|tag|label|hot|public|host|dedupe?)_key$|(^|_)(first|second|last|render|one)_pass$"
)
_VARIABLE_ENDING = re.compile(r"(^|_)(token|key|secret|pass|pat|dsn|auth|credentials?|key_id)$|_pwd$")
_VARIABLE_WORD = re.compile(r"(^|_)(api_?key|secret|password|token)_")
_NOT_A_VALUE = re.compile(
    r"_(file|path|dir|url|uri|endpoint|name|arn|id|type|header|var|env|sock|helper|encoding|model|mode|policy|limit"
    r"|budget|count|length|ttl|expiry|lifetime|timeout|prefix|scopes?|audience|issuer|algorithm|method|provider|backend"
    r"|store|region|project|version|format|field|source|strategy|command|host|location|pattern|regex|prompt)$"
)
_IDENTIFIER = re.compile(
    r"[A-Z]{2,10}-\d{1,6}|([\w.=-]+/)+[\w.-]*\.[a-z][a-z0-9]{1,7}"
)  # a ticket, or an object's path
_SETTING = re.compile(r"true|false|yes|no|on|off|none|null|\d{1,7}(\.\d+)?|[~.]{0,2}/[\w./ -]*\.\w{1,5}", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,14}|[A-Z]{1,15}|\d{1,11}|(.)\1*")
_COOKIE_FACT = re.compile(r"[\d.:TZ+ -]{1,25}|[A-Z][a-z]+/[A-Za-z_/]+|[\w.+-]+@[\w.-]+|(https?:/)?/[\w./-]*")
_STAND_IN = re.compile(
    r"pass(word|wd)?|pwd|secret|x+|\*+|\.+|\$\{?[a-z_]+\}?|\$[{(].*|%\(.*|%\w+%|%s|[{<\[].*[}>\]]|[{<\[][{%a-z_-]*|your[\w-]*|(my|db)?_?password|changeme|redacted"
    r"|string|str|text|required|optional|missing|invalid|incorrect|expired|hidden|none|null|true|false|yes|no|n/a",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(
    r"(?i)(?<![a-z])(your|example|here|placeholder|change.?(me|this)|replace|insert)(?![a-z])|xxxx|\.\.\.|…|\*\*\*"
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ABOUT_A_CREDENTIAL = re.compile(
    r"(^|_)(check|validate|verify|strength|score|rate|hash|decode|parse|inspect|introspect|revoke|mask|scan|is)_"
    r"(\w+_)?(password|passphrase|token|key|secret|jwt|strength)(_|$)"
    r"|(^|_)(passwords?|tokens?|keys?|jwt|licenses?)_(check|validate|verify|strength|score|hash|decode|introspect|revoke)"
)
_GIVEN_AS_DATA = re.compile(r"(^|_)(new|confirm|candidate|proposed)_|^license_key$")

# Keys that announce themselves; a group marks the secret part. Each format comes after two cheaper things to look for.
KEY_FORMATS = tuple(
    (trigger[-1], trigger, re.compile(pattern))
    for trigger, pattern in (
        (b"sk-", rb"sk-(?:(?<![\w-]sk-)|(?<=\\[nrt]sk-))(?=[\w-]*\d)(?=[\w-]*[A-Za-z0-9]{20})[\w-]{32,}"),
        (b"k_live_", rb"[sr]k_live_[A-Za-z0-9]{20,}"),
        *((b"gh%c_" % kind, rb"gh%c_(?!(?i:x){8})[A-Za-z0-9]{36,}" % kind) for kind in b"pos"),
        (b"glpat-", rb"glpat-(?=[\w-]{0,19}\d)[\w-]{20,}"),
        (b"hf_", rb"hf_(?=[a-z]*[A-Z])(?=[A-Z]*[a-z])[A-Za-z]{34}(?!\w)"),
        (b"gsk_", rb"gsk_(?=[A-Za-z]*\d)[A-Za-z0-9]{48,}"),
        (b"xai-", rb"xai-(?=[A-Za-z]*\d)[A-Za-z0-9]{60,}"),
        (b"whsec_", rb"whsec_(?=[A-Za-z]*\d)[A-Za-z0-9+/]{24,}"),
        (b"/services/T", rb"hooks\.slack\.com/services/T\w+/B\w+/(?!XXXX)([A-Za-z0-9]{24})"),
        (b"/webhooks/", rb"/api/webhooks/\d{17,}/([\w-]{60,})"),
        (b"eyJ", rb"eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]{10,}+\.eyJ[\w-]{10,}+\.(?!__secret_)([\w-]{40,})"),
        (b"github_pat_", rb"github_pat_\w{50,}"),
        (b"xox", rb"xox[abprs]-\d+-[\w-]{20,}"),
        (b"AIza", rb"AIza(?:(?<![\w+/-]AIza)|(?<=\\[nrt]AIza))[\w-]{35}(?![\w+/-])"),
    )
)
PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\:,-]{60,}?-----END [A-Z ]*PRIVATE KEY-----")


def snake_case(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower().replace("s_3_", "s3_")


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    """Of a header, a query parameter, or a field of a form or of JSON."""
    words = snake_case(name)
    if _CERTAIN.search(words):
        return Secrecy.CERTAIN
    return Secrecy.AMBIGUOUS if _AMBIGUOUS.search(words) and not _ORDINARY.search(words) else Secrecy.NONE


def is_password(name: str) -> bool:
    return bool(_PASSWORD.search(snake_case(name)))


@functools.lru_cache(maxsize=4096)
def _variable_secrecy(name: str) -> Secrecy:
    words = snake_case(name)
    if _ORDINARY.search(words):
        return Secrecy.NONE
    if _CERTAIN.search(words) or _VARIABLE_ENDING.search(words):
        return Secrecy.CERTAIN
    return Secrecy.AMBIGUOUS if _VARIABLE_WORD.search(words) and not _NOT_A_VALUE.search(words) else Secrecy.NONE


def is_secret_variable(name: str, value: str) -> bool:
    level = _variable_secrecy(name)
    if level is Secrecy.NONE or not value.strip() or _SETTING.fullmatch(value):
        return False
    if secrecy(name) is not Secrecy.CERTAIN and (
        _NAMES_A_THING.search(snake_case(name)) or _IDENTIFIER.fullmatch(value)
    ):
        return looks_generated(value) and not _IDENTIFIER.fullmatch(value)
    return level is Secrecy.CERTAIN or is_distinctive(value)


def may_be_secret_variable(name: str) -> bool:
    return _variable_secrecy(name) is not Secrecy.NONE


def is_distinctive(value: str) -> bool:
    """Whether a secret can be replaced wherever it appears. `test` or `password` would mangle ordinary text."""
    if len(value) < 8:
        return len(value) >= 6 and bool(re.search(r"[A-Za-z]", value) and re.search(r"\d", value))
    return not _PLAIN_WORD.fullmatch(value)


def is_distinctive_cookie(value: str) -> bool:
    """Cookies also hold dates, time zones and addresses, which are ordinary data wherever else they stand."""
    return len(value) >= 10 and is_distinctive(value) and not _COOKIE_FACT.fullmatch(value)


def is_opaque(value: str) -> bool:
    """Whether a value looks generated."""
    if not re.fullmatch(r"[\w.~+/=%|:-]{12,}", value) or not re.search(r"[A-Za-z]", value):
        return False
    return len(value) >= 20 or bool(re.search(r"\d", value))


def looks_generated(value: str) -> bool:
    """Unlike a name in source code, which may have digits too: `sha256_key`, `Ed25519PrivateKey`."""
    for word in re.findall(r"[A-Za-z0-9+/]{8,}", value):
        digits, parts = sum(map(str.isdigit, word)), _WORD.findall(word)
        if digits < len(word) and (len(re.findall(r"\d+", word)) >= 3 or (len(word) >= 12 and digits >= 6)):
            return True
        if len(word) >= 12 and len(word) < 2.8 * len(parts):
            return True
    return bool(_UUID.search(value))


def is_subject(name: str, operation: str) -> bool:
    """Whether a call is about the credential in this field, and not merely authorised by it."""
    return bool(_GIVEN_AS_DATA.search(snake_case(name)) or _ABOUT_A_CREDENTIAL.search(snake_case(operation)))


def is_example(value: str) -> bool:
    return is_stand_in(value) or bool(_EXAMPLE.search(value))


def is_stand_in(value: str) -> bool:
    """Whether a value only shows where a secret would go, as in documentation."""
    return bool(_STAND_IN.fullmatch(value))


def hides_variable(redact: Fields, name: str, value: str) -> bool:
    """Return whether a variable is secret, by its own name or because `redact` names it. A blank one never is."""
    return is_secret_variable(name, value) or (redact.has_variable(name) and bool(value.strip()))
