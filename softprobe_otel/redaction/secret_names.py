"""Which names are taken for those of credentials. docs/secrets.md lists the same rules."""

import enum
import functools
import re

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.placeholders import PLACEHOLDER
from softprobe_otel.redaction.values import WORD, is_distinctive, looks_generated, looks_random
from softprobe_otel.tape.fields import Fields


class Secrecy(enum.Enum):
    """How sure a request's field is to hold a credential, going by its name alone."""

    NONE = enum.auto()
    AMBIGUOUS = enum.auto()  # a `token` or a `key` is as often a page cursor or an id
    CERTAIN = enum.auto()


class Label(enum.Enum):
    """What a name asks of the value after it, before that counts as a credential."""

    PASSWORD = enum.auto()  # anything that a person might choose
    CREDENTIAL = enum.auto()  # anything but ordinary data
    LIKELY = enum.auto()  # a value that looks random
    UNCLEAR = enum.auto()  # a long random value in both cases, which few ids are
    COOKIES = enum.auto()  # pairs, each judged by itself
    STORED = enum.auto()  # whatever a secret manager has kept


_VENDORS = (
    "openai|anthropic|claude|gemini|google|azure|aws|gcp|cohere|mistral|groq|hf|stripe|twilio|sendgrid|mailgun|slack"
    "|github|gitlab|datadog|dd|algolia|pinecone|supabase|firebase|maps|serp|tavily"
)
# The last words of a name, in snake case, and an example. The first row that matches decides; None is no credential.
NAMES = (
    (
        None,
        r"(page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|delta|skip|resume|scroll|start"
        r"|end|last|after|before|idempotency|idempotence|client_request|request|change|lock|cancel|cancellation|sort"
        r"|partition|row|cache|foreign|routing|object|project|s3|range|hash|shard|surrogate|web_?socket|ws|header|gpg|eos|bos"
        r"|pad|unk|sep|cls|mask|stop|max|min|per|public|pub|public_key|publishable|site|evaluated|forward|backward|progress)"
        r"_?(token|key)",
        "nextPageToken",
    ),
    (
        None,
        r"^(has|is|use|needs?|requires?|show|hide|enable|disable|allow|forgot|no|ask|skip|invalid|wrong|err|error|msg)_(a_)?"
        r"(password|authorization|auth|api_key)|(first|second|last|render|one|single|multi|boarding|day|season)_pass",
        "has_password",
    ),
    (Label.COOKIES, r"^(set_|http_)?cookies?", "Set-Cookie"),
    (Label.STORED, r"secret_(string|binary|value|text)", "SecretString"),
    (
        Label.PASSWORD,
        r"[a-z]*(password|passwd|passphrase|passwort)s?|psk|pass_(word|phrase)|pwd|mnemonic",
        "PGPASSWORD",
    ),
    (Label.PASSWORD, r"(?<=_)(pass|pw)|passcode|(require|ssh|store|key|db)pass|(db|bind|root)pw|masterauth", "db_pass"),
    (Label.CREDENTIAL, r"[a-z]*(apikey|authorization)|authentication|client_assertion|^mcp_session_id", "X-ApiKey"),
    (
        Label.CREDENTIAL,
        r"(client|api|app|consumer|webhook|signing|shared|jwt|session|oauth|totp|key|admin)_?secret",
        "appSecret",
    ),
    (
        Label.CREDENTIAL,
        r"(api|secret|private|access|subscription|signing|license|master|auth|functions|account|encryption|admin"
        r"|shared|hmac|service_role)_?keys?",
        "AccountKey",
    ),
    (
        Label.CREDENTIAL,
        r"(access|refresh|id|auth|api|session|security|bearer|private|bot|oauth|vault|secret)_?tokens?",
        "_authToken",
    ),
    (Label.CREDENTIAL, r"^x_(amz|goog)_(signature|credential)", "X-Amz-Signature"),
    (
        Label.LIKELY,
        rf"(app|application|client|consumer|service|write|deploy|crypto|aes|fernet|jwt|integration|unseal"
        rf"|{_VENDORS})_?key",
        "stripe_key",
    ),
    (
        Label.LIKELY,
        r"[a-z]*(token|secret)|tokens|secrets|credentials?|creds|auth|jwt|bearer|pat|pass|pw",
        "github_token",
    ),
    (Label.LIKELY, r"sessionid|(j|php)sess(ion)?id|shared_access_signature", "JSESSIONID"),
    (Label.LIKELY, r"totp|device_code|x_honeycomb_team", "device_code"),
    (Label.UNCLEAR, r"key|sig|signature", "secondaryKey"),
)
_NAMES = [(label, lazy_pattern(rf"(?:^|_)(?:{pattern})$")) for label, pattern, _ in NAMES]
# Each name above has one of these patterns in it. The search starts from them, so they avoid common words.
# A listing or logprobs may have "key" or "token" in every item, and a placeholder has __secret_.
STEMS = """
    (?i)passw (?i)phrase (?i)passcode (?i:pass)[^a-z] (?i)pwd (?i:[^a-z]pw) (?i)(root|bind|db)pw (?i)mnemonic
    (?i)psk (?i)totp device_code deviceCode (?i)honeycomb-team
    (?i)credential (?i)creds (?i:auth)[^a-z] (?i)authorization (?i)authentication (?i)cookie (?i)t_assertion tAssertion
    (?i)sessid (?i)sessionid (?i)session[_-]id (?i)sig= (?i)signature (?i)jwt (?i)bearer (?i:_pat)[^a-z]
    (?i)[^_]secret (?i)[^_]_secret (?i)^_?secret __SECRET __secret[^_]
    [^"<](?i:key)[^a-z] (?i)^key (?i)[a-z_]keys "KEY [^"](?i:token)[^a-z] (?i)^token (?i)_tokens "TOKEN
    "(?i:key|token)[^a-z"]
""".split()  # noqa: SIM905

# Words after a credential's name that leave it one: OPENAI_KEY_2, password_confirmation, client-key-data.
_SUFFIX = lazy_pattern(
    r"(_(\d+|[a-z]|prod|production|dev|development|staging|stage|test|live|old|new|backup|primary|secondary|alt|main"
    rf"|admin|value|raw|plain|plaintext|b_64|base_64|hex|string|base|data|confirm|confirmation|again|repeat|{_VENDORS}))+$"
)
_PASSWORD = lazy_pattern(r"pass(word|wd|phrase)?(_|$)|pwd$")
_CERTAIN = lazy_pattern(
    r"(password|passwd|passphrase|apikey|authorization|(^|_)pwd|^(x_)?authentication"
    r"|(^|_)(client|api|app|consumer|webhook|signing|shared)_?secret"
    r"|(^|_)(api|secret|private|access|subscription|signing|license|master|auth|functions)_?key"
    r"|(^|_)(access|refresh|id|auth|api|session|security|bearer|private|bot|oauth|vault)_?token"
    r"|(^|_)client_assertion|^mcp_session_id|^(set_)?cookie|^x_(amz|goog)_(signature|credential))$"
    r"|(^|_)password_(\d|confirm|confirmation)$"
)
_AMBIGUOUS = lazy_pattern(r"(^|_)(token|key|secret|auth|sig|signature|jwt|credentials?)$")
_ORDINARY = lazy_pattern(
    r"(^|_)(page|next|continuation|cursor|sync|idempotency|sort|partition|row|cache|primary|foreign|routing|object"
    r"|project|s3|range|hash|shard|surrogate|websocket|gpg|eos|bos|pad|unk|sep|cls|mask|stop|max|min|per)_(token|key)$"
    r"|^(has|is|use|needs?|requires?|show|hide|enable|disable|allow|forgot)_(a_)?(password|authorization|auth|api_key)$"
)
# Such a key names a thing more often than it unlocks one, so its value decides.
_NAMES_A_THING = lazy_pattern(
    r"(^|_)(issue|ticket|feature|flag|experiment|storage|blob|file|bucket|redis|queue|lookup|group|config|message|order"
    r"|item|record|entity|field|column|data|dataset|input|output|index|metric|locale|space|board|state|lock|join|merge"
    r"|id|unique|prompt|model|task|job|tag|label|hot|public|host|dedupe?)_key$|(^|_)(first|second|last|render|one)_pass$"
)
_VARIABLE_ENDING = lazy_pattern(r"(^|_)(token|key|secret|pass|pat|dsn|auth|credentials?|key_id)$|_pwd$")
_VARIABLE_WORD = lazy_pattern(r"(^|_)(api_?key|secret|password|token)_")
_NOT_A_VALUE = lazy_pattern(
    r"_(file|path|dir|url|uri|endpoint|name|arn|id|type|header|var|env|sock|helper|encoding|model|mode|policy|limit"
    r"|budget|count|length|ttl|expiry|lifetime|timeout|prefix|scopes?|audience|issuer|algorithm|method|provider|backend"
    r"|store|region|project|version|format|field|source|strategy|command|host|location|pattern|regex|prompt"
    r"|hash|digest|fingerprint|sha_?\d*|ids|ref|hint|at|uuid|etag|checksum|scheme)$"
)
# A ticket, or an object's path.
_IDENTIFIER = lazy_pattern(r"[A-Z]{2,10}-\d{1,6}|([\w.=-]+/)+[\w.-]*\.[a-z][a-z0-9]{1,7}")
_SETTING = lazy_pattern(
    r"true|false|yes|no|on|off|none|null|\d{1,7}(\.\d+)?|[~.]{0,2}/[\w./ -]*\.\w{1,5}", re.IGNORECASE
)
# NAME=VALUE, for variables that are named like a key and are public: a key pair's half, a key's id, a shortcut.
_PUBLIC_VARIABLE = lazy_pattern(
    r"(?is)\w*(PUB(LIC)?_KEY=(?!pk[-_]).{43,}|(KMS|GPG)_KEY_ID=.*|KEY=((ctrl|alt|shift|cmd|meta)\+)+\w{1,9})"
)
_ABOUT_A_CREDENTIAL = lazy_pattern(
    r"(^|_)(check|validate|verify|strength|score|rate|hash|decode|parse|inspect|introspect|revoke|mask|scan|is)_"
    r"(\w+_)?(password|passphrase|token|key|secret|jwt|strength)(_|$)"
    r"|(^|_)(passwords?|tokens?|keys?|jwt|licenses?)_(check|validate|verify|strength|score|hash|decode|introspect|revoke)"
)
_GIVEN_AS_DATA = lazy_pattern(r"(^|_)(new|confirm|candidate|proposed)_|^license_key$")


def snake_case(name: str) -> str:
    """Return a name as lower-case words joined by underscores, however it was written."""
    return "_".join(WORD.findall(name)).lower().replace("s_3_", "s3_")


@functools.lru_cache(maxsize=4096)
def label_of(name: str) -> Label | None:
    """Return what a name in any text or data says about its value, or None if it is no credential's name."""
    words = snake_case(name)
    if name in ("ClientToken", "clientToken"):  # AWS's idempotency key; Vault's client_token is a credential
        return None
    for form in (words, _SUFFIX.sub("", words)):
        for label, pattern in _NAMES:
            if pattern.search(form):
                if label is Label.UNCLEAR and _NAMES_A_THING.search(form):
                    return Label.UNCLEAR if re.search("(storage|redis|data)_key", form) else None
                return label
    return Label.LIKELY if name.isupper() and _VARIABLE_WORD.search(words) and not _NOT_A_VALUE.search(words) else None


@functools.lru_cache(maxsize=4096)
def secrecy(name: str) -> Secrecy:
    """Return how sure a header, a query parameter or a field of a request is to hold a credential."""
    words = snake_case(name)
    if _CERTAIN.search(words):
        return Secrecy.CERTAIN
    return Secrecy.AMBIGUOUS if _AMBIGUOUS.search(words) and not _ORDINARY.search(words) else Secrecy.NONE


def is_password(name: str) -> bool:
    """Return whether a name is that of a password, which a person chose and others could guess."""
    return bool(_PASSWORD.search(snake_case(name)))


@functools.lru_cache(maxsize=4096)
def _variable_secrecy(name: str) -> Secrecy:
    words = snake_case(name)
    if _ORDINARY.search(words) or words in ("pwd", "oldpwd"):
        return Secrecy.NONE
    if _CERTAIN.search(words) or _VARIABLE_ENDING.search(words) or label_of(name) is Label.PASSWORD:
        return Secrecy.CERTAIN
    return Secrecy.AMBIGUOUS if _VARIABLE_WORD.search(words) and not _NOT_A_VALUE.search(words) else Secrecy.NONE


@functools.lru_cache(maxsize=4096)
def _hints_at_secret(name: str) -> bool:
    """Return whether a variable with this name is secret if its value looks random."""
    words = snake_case(name)
    has_word = re.search(r"(^|_)(keys?|pat|pass|cookie|salt|pepper)(_|$)", words) and not _NOT_A_VALUE.search(words)
    is_public = re.search(r"(^|_)(public|pub|gpg|cache|idempotency|sort|partition|object|s3)_key", words)
    return words != "pwd" and not is_public and bool(has_word or label_of(name))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable holds a credential."""
    if not may_be_secret_variable(name) or not value.strip() or _PUBLIC_VARIABLE.fullmatch(f"{name}={value}"):
        return False
    if _SETTING.fullmatch(value):
        return value.isdigit() and len(value) >= 4 and label_of(name) is Label.PASSWORD
    if PLACEHOLDER.fullmatch(value):  # a replay has set it
        return True
    level = _variable_secrecy(name)
    if level is Secrecy.NONE:
        return len(value) >= 12 and looks_random(value) and not _IDENTIFIER.fullmatch(value) and " " not in value
    if secrecy(name) is not Secrecy.CERTAIN and (
        _NAMES_A_THING.search(snake_case(name)) or _IDENTIFIER.fullmatch(value)
    ):
        return looks_generated(value) and not _IDENTIFIER.fullmatch(value)
    return level is Secrecy.CERTAIN or is_distinctive(value)


def may_be_secret_variable(name: str) -> bool:
    """Return whether some value would make a variable of this name secret."""
    return _variable_secrecy(name) is not Secrecy.NONE or _hints_at_secret(name)


def is_subject(name: str, operation: str) -> bool:
    """Return whether a call is about the credential in this field, and not merely authorised by it."""
    return bool(_GIVEN_AS_DATA.search(snake_case(name)) or _ABOUT_A_CREDENTIAL.search(snake_case(operation)))


def hides_variable(redact: Fields, name: str, value: str) -> bool:
    """Return whether a variable is secret, by its own name or because `redact` names it. A blank one never is."""
    return is_secret_variable(name, value) or (redact.has_variable(name) and bool(value.strip()))
