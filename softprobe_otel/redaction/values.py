"""What a value looks like: generated, chosen by a person, or ordinary data."""

import re
from itertools import pairwise

from softprobe_otel._util.lazy_patterns import lazy_pattern

WORD = lazy_pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
UUID = lazy_pattern(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# Values that stand under a credential's name and are none: the kind, its pattern, and an example.
ORDINARY_FORMS = (
    ("type or call", r"[A-Za-z_][A-Za-z_.: ]*\d{0,3}[(\[<][^!@#$^~]*[)\]>][?,;]?( [\w ']+)?", "varchar(255) NOT NULL"),
    (
        "type or algorithm",
        r"(?i:(u?int|float|bytes|str|n?(var)?char|utf|base|sha|md|rsa|aes|argon|pbkdf|ed|x|[hrep]s|oauth|ntlmv|tls"
        r"|scram-sha|hmac-sha|wpa|sigv|pkcs)[_-]?\d{1,5}(id|url|a)?([_-](sha|gcm|cbc|psk|hmac|le|be)[_-]?\d*)*)",
        "pbkdf2_sha256",
    ),
    (
        "type",
        r"\[?(String|ID|Int)!(\]!?)?|([A-Z][a-z]+)+(8|16|32|64|128|256)(Array|String|Bytes|Str|Key)",
        "Uint8Array",
    ),
    ("icon or selector", r"(mdi|fa[bsr]?|bi|icon|lucide)[-:][a-z-]+|#[a-z]+(-[a-z]+)+(-\d)?", "#password-field-2"),
    ("sentence without spaces", r"(?=.*[\u3040-\u9fff]{6})[^A-Za-z]+", "8文字以上の英数字"),
    ("line drawing", r"[+|]-{4,}\w*", "+----INDENT_WS"),
    ("escaped text", r"\d{0,2}(\\+u[0-9a-fA-F]{4}){2,}", r"\u5bc6\u7801"),
    ("variable", r"(\$|os\.environ/)[A-Z]+\d?(_[A-Z]*\d{0,2})+", "$DB_PASSWORD_2"),
    ("date", r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ][\d:.]+ ?(Z|UTC|[+-][\d:]+)?)?|\d\d?[-/.]\d\d?[-/.]\d{4}", "2027-01-04"),
    ("quantity", r"\d{1,4}(\.\d+)? ?(ms|[smhd]|days?|px|r?em|%|bits?|chars?)|\d\d?[-:]\d\d?", "90d"),
    ("validation rule", r"([a-z_]+\|)*(min|max|size|between|len)\w*[:=][\d,]+(\|[a-z_:\d]+)*", "required|min:8"),
    ("version", r"[v^~<>=]{0,2}\d+(\.[\dx*]+)+([-+]?[a-z]+\.?\d*)?", "^2.14.0"),
    ("licence", r"(?i:[a-z]+(-[a-z]+)*-v?\d\.\d+[a-z+-]*|bsd-\d-clause[a-z-]*|cc0-1\.0|mit-0|0bsd)", "apache-2.0"),
    ("path", r"(~|\.\.?|\$\w+)?/[\w.@{}:/ *~-]*|[A-Za-z]:[\\/].*", "/run/secrets/db_2"),
    (
        "file",
        r"[\w./-]+\.(pem|key|crt|pub|p8|p12|pfx|jks|json|ya?ml|toml|txt|env|gpg|enc|html?|py|[jt]sx?|png|svg|csv|md)",
        "keys/prod-2027.pem",
    ),
    ("URL", r"[a-z][a-z\d+.-]*://.*", "https://login.example/oauth2"),
    ("address", r"[\w.+-]+@([a-z][a-z-]+\.)+[a-z]{2,6}", "zoe2@shop.example"),
    (
        "reference",
        r"(arn|urn|vault|env|file|ssm|secretsmanager|keyring|ref|kms):.+|(projects|secrets?|kv|alias)/[\w./#-]+"
        r"|![A-Za-z]+( .*)?|@Microsoft\.KeyVault.*",
        "vault:secret/db#v2",
    ),
    ("entry point", r"[A-Za-z]+(\.[a-z_]+)+:[A-Za-z_]+", "shop.auth:Checker"),
    ("template", r".*(\$\{\w|\$\([A-Za-z]|\{\{.*\}\}|#\{\w|<%|%\(\w+\)|\{[a-z_][\w.!:]*\}).*", "{{ db_password }}"),
    ("pattern", r"\^.*\$|.*(\[A-Z|\[a-z|\[0-9|\(\?[=:i]|\\[dwsS][+*{]).*", "^[a-z0-9]{8,}$"),
    ("mask", r".*([*•●]{3}|[xX]{5}|\.\.\.|…).*", "sk-****3f9a"),
)
_ORDINARY = lazy_pattern("|".join(f"(?:{pattern})" for _, pattern, _ in ORDINARY_FORMS))
_BASE64 = lazy_pattern(r"[A-Za-z\d+/]{20,}={0,2}")
_NAME_IN_CODE = lazy_pattern(r"[A-Za-z_$]\w*((\.|::|->)[A-Za-z_]\w*)+|_*[A-Z][A-Z\d]*(_[A-Z\d]+)+|\.+[a-z_]\w*")

# What forms, messages and schemas say about a credential. A value of plain words with one of these in it is no secret.
_MESSAGE_WORDS = frozenset(
    """
    a an and are at be by can cannot do does for from has have if in is it must no not of on or please should that the
    this to was with you your
    absent again allowed any argon array attribute auto bad basic bcrypt bearer binary blank blob bool boolean bytes
    callable change changed char character characters check choose column configured confirm confirmation correctly
    current default deleted denied deprecated description dict digest disabled empty enabled encrypted enter env error
    expired failed false field filtered forgot forgotten form generate generated hash hashed help hidden hint identity
    ignored implicit include incorrect inherit input int integer invalid keyring label least length list login long
    manual masked match medium mismatch missing name needed never new nil none null nullable number object ok old omit
    omitted optional param parameter pending placeholder plain plaintext policy present prompt protected provided
    redacted ref removed repeat required reserved reset revoked rotated same scrypt self sensitive set short show str
    string strong text title todo too true type unchanged undefined unknown unreserved unset update updated used valid
    value varchar weak wrong yes
    """.split()  # noqa: SIM905
)
# A value of only these words names a credential, as a Kubernetes reference or a variable in code does.
_NAME_WORDS = frozenset(
    """
    access account admin api app auth aws client credential credentials creds database db id key keys mysql pass
    passphrase passwd password postgres private proxy pw pwd redis refresh root rsa secret secrets server service
    session smtp ssh ssl tls token tokens user username x
    """.split()  # noqa: SIM905
)
_PASSWORD_TRANSLATED = lazy_pattern(
    r"(?i)passwor[td]\b.|.\bpassword|passwort|kennwort|mot de passe|contrase[ñn]a|\bclave\b|\bsenha\b|palavra.passe"
    r"|wachtwoord|has[łl]o\b|\bheslo\b|l[öo]senord|passord|adgangskode|salasana|jelsz[óo]|\bparol[aăe]?\b|[şs]ifre"
    r"|lozinka|\bgeslo\b|kata (sandi|laluan)|contrasenya|pasahitza|nenosiri|wagwoord|lykilorð|mật khẩu|cyfrinair"
    r"|парол|密码|密碼|パスワード|비밀번호|كلمة|סיסמה|κωδικός|पासवर्ड|รหัสผ่าน"
)
# What programs give a local server or an emulator that wants some key and checks none.
_DUMMY = lazy_pattern(
    r"(?i)(sk-)?(lm[-_]?studio|ollama|vllm|local(ai|host|stack)?|llama[-_.]?cpp|anything|unused|empty|dummy|fake|mock"
    r"|no|not|none|placeholder|test(ing)?)([-_ ](api|key|token|value|needed|required|used|set|a|real))*"
)
_FIXTURE = lazy_pattern(
    r"(?i)(test|mock|fake|dummy|sample|stub)([-_](api|access|refresh|auth|client))?[-_]?(key|token|secret|pass(word)?)"
    r"([-_]?\d{1,3})?|sk[-_]test[-_]\d{1,6}|deadbeef\d{0,6}"
)
_PLAIN_WORD = lazy_pattern(r"[A-Za-z][a-z]{0,14}|[A-Z]{1,15}|\d{1,11}|(.)\1*")
_STAND_IN = lazy_pattern(
    r"(?i)pass(word|wd)?|pwd|secret|x+|\*+|\.+|\$\{?[a-z_]+\}?|\$[{(].*|%\(.*|%\w+%|%s|[{<\[].*[}>\]]"
    r"|[{<\[][{%a-z_-]*|your[\w-]*|(my|db)?_?password|my_?pass|changeme|redacted"
    r"|string|str|text|required|optional|missing|invalid|incorrect|expired|hidden|none|null|true|false|yes|no|n/a"
)
_EXAMPLE = lazy_pattern(
    r"(?i)(?<![a-z])(your|example|here|placeholder|change.?(me|this)|replace|insert|redacted)(?![a-z])"
)
_SURE_EXAMPLE = lazy_pattern(r"xxxxx|XXXXX|EXAMPLE|0{12}|\.\.\.|…|\*\*\*")
_COOKIE_FACT = lazy_pattern(
    r"[\d.:TZ+ -]{1,25}|[A-Z][a-z]+(/|%2F)[A-Za-z_/]+|[\w.+-]+@[\w.-]+|(https?:/)?/[\w./-]*|deleted|true|false"
)
_SESSION_COOKIE = lazy_pattern(r"(?i)s(es)?s?id|sess|token|auth|[cx]srf|jwt|remember|login|key|secret|ticket|pass")

# For each letter, those that commonly follow it in English and its neighbours: about half of all pairs.
_COMMON_PAIRS = frozenset(
    row[0] + second
    for row in """
    a:bcdfghiklmnprstuvwxyz b:abeilorsuy c:acehiklorstuy d:adegilnorsuvwy e:abcdefghiklmnopqrstuvwxy f:aefilorstuy
    g:aeghilnorsuy h:aeilmnortuwy i:abcdefgklmnoprstvxz j:aeiou k:aeilnosuy l:acdefiklmopstuvy m:abeimnopsuy
    n:acdefghiklnoprstuvy o:abcdefgiklmnoprstuvwxy p:aehiloprstuy q:lu r:abcdefgiklmnoprstuvwy s:acehiklmnopqstuwy
    t:acehilmoprstuwy u:abcdefgilmnoprst v:aeiou w:aehinors x:aceipt y:aeilmnopst z:aeiou
    """.split()  # noqa: SIM905
    for second in row[2:]
)


def _is_unpronounceable(letters: str) -> bool:
    rare = sum(first + second not in _COMMON_PAIRS for first, second in pairwise(letters.lower()))
    return len(letters) >= 8 and 3 * rare >= len(letters) - 1


def looks_generated(value: str) -> bool:
    """Return whether a program made the value up. A name in code may have digits too: `Ed25519PrivateKey`."""
    for word in re.findall(r"[A-Za-z0-9+/]{8,}", value):
        digits, parts = sum(map(str.isdigit, word)), WORD.findall(word)
        if digits < len(word) and (len(re.findall(r"\d+", word)) >= 3 or (len(word) >= 12 and digits >= 6)):
            return True
        if len(word) >= 12 and len(word) < 2.8 * len(parts):
            return True
    return bool(UUID.search(value))


def looks_random(value: str) -> bool:
    """Return whether a value is not made of words. This also finds what `looks_generated` misses for lack of digits."""
    value = value[:256]
    parts = WORD.findall(value)
    letters = [part for part in parts if part.isalpha()]
    in_words = sum(len(part) for part in letters if len(part) > 2 and _is_word(part))
    total = sum(map(len, parts))
    if len(parts) <= 12 and 3 * in_words >= 2 * total:
        return False
    if looks_generated(value) or any(map(_is_unpronounceable, [*letters, *re.findall(r"[A-Za-z]{12,}", value)])):
        return True
    has_digits_within = re.search(r"[A-Za-z]\d+[A-Za-z]", value)
    return bool(letters) and total >= (12 if has_digits_within else 16) and 3 * in_words < total


def _is_word(letters: str) -> bool:
    rare = sum(first + second not in _COMMON_PAIRS for first, second in pairwise(letters.lower()))
    return 5 * rare < len(letters) or letters.lower() in ("http", "https", "html", "jwt", "aws", "mysql", "pwd")


def is_mixed_case_key(value: str, shortest: int) -> bool:
    """Return whether a value is random and in both cases, unlike a digest, a UUID or most other ids."""
    is_one_word = len(value) >= shortest and re.fullmatch(r"[\w+/-]+={0,2}", value)
    run = max(re.findall(r"[A-Za-z\d+/]+", value), key=len, default="")
    return bool(is_one_word) and not (run.islower() or run.isupper()) and looks_random(run) and not _is_path(value)


def _is_path(value: str) -> bool:
    return sum(bool(re.fullmatch(r"[a-z]{4,}|\d+", part)) for part in value.split("/")) * 16 > len(value)


def has_ordinary_form(value: str) -> bool:
    """Return whether a value is a type, a date, a path, a reference or another of the ORDINARY_FORMS."""
    if len(value) > 512 or (_BASE64.fullmatch(value) and is_mixed_case_key(value, 20)):  # it may start with a slash
        return False
    return bool(_ORDINARY.fullmatch(value)) or (bool(_NAME_IN_CODE.fullmatch(value)) and _is_identifier(value))


def _is_identifier(value: str) -> bool:
    """Unlike `Summer.Rain2024` or `ADMIN_2024`, which are passwords."""
    return not looks_random(value) and not re.search(r"(?<!\d)(?!256|512|25519)\d{3}|(?<!\d)(?!64|32)\d\d$", value)


def is_wording(value: str) -> bool:
    """Return whether a value is a label, a message or a translation, or only names a credential."""
    if looks_random(value) and " " not in value and value.isascii():
        return False
    if " " not in value.strip() and re.search(r"[\d!@$%^&*+]", value):
        return False
    words = [word.lower() for word in WORD.findall(value)]
    if not value.isascii() and not re.search(r"[a-zA-Z]\d|\d[a-zA-Z]", value):
        return True
    if " " in value and (_PASSWORD_TRANSLATED.search(value) or re.fullmatch(r"[A-Z][a-z']+( \S+)+[a-z.?:)]", value)):
        return True
    translated = _PASSWORD_TRANSLATED.search(value) and "password" not in value.lower()
    return bool(translated) or not _MESSAGE_WORDS.isdisjoint(words) or _NAME_WORDS.issuperset(words)


def says_password(value: str) -> bool:
    """Return whether a text has the word for a password in it, in one of many languages."""
    return bool(_PASSWORD_TRANSLATED.search(value)) and (" " in value or "password" not in value.lower())


def is_dummy(value: str) -> bool:
    """Return whether a value is a well-known filler for a key that nobody checks, such as `lm-studio`."""
    return bool(_DUMMY.fullmatch(value))


def is_fixture(value: str) -> bool:
    """Return whether a value says that it was made up for a test, as `mock-token-2` does."""
    return bool(_FIXTURE.fullmatch(value))


def is_to_be_filled_in(value: str) -> bool:
    """Return whether a value asks the reader for the real one, as those in a `.env.example` do."""
    return bool(re.fullmatch(r"(?i)your([-_ ][a-z]+)+|<[a-z_ -]+>|(change|replace)[-_ ]?(me|this)", value))


def is_distinctive(value: str) -> bool:
    """Return whether a secret can be replaced wherever it appears. `test` or `password` would mangle ordinary text."""
    if len(value) < 8:
        return len(value) >= 6 and bool(re.search(r"[A-Za-z]", value) and re.search(r"\d", value))
    if _PLAIN_WORD.fullmatch(value):
        return value.isalpha() and len(set(value)) > 1 and _is_unpronounceable(value)
    return not is_dummy(value)


def has_credential_form(value: str) -> bool:
    """Return whether a value can be taken for a credential anywhere, although no request has used it as one."""
    is_few_words = len(value) < 16 and re.fullmatch(r"[A-Za-z _.-]+", value) and not looks_random(value)
    return is_distinctive(value) and not is_few_words


def is_session_cookie(name: str, value: str) -> bool:
    """Return whether a cookie may let its holder in, unlike a preference such as `currency=EUR`."""
    if _SESSION_COOKIE.search(name):
        return len(value) > 1 and value.lower() not in ("deleted", "true", "false", "yes", "no", "null", "none")
    if value.isdigit():
        return len(value) > 13  # longer than a time in milliseconds
    return len(value) >= 8 and not _COOKIE_FACT.fullmatch(value) and looks_random(value)


def is_distinctive_cookie(name: str, value: str) -> bool:
    """Return whether a cookie's value can be replaced wherever it appears, unlike a date or a time zone."""
    is_plain = len(value) < 10 or not is_distinctive(value) or _COOKIE_FACT.fullmatch(value)
    return not is_plain and is_session_cookie(name, value)


def is_opaque(value: str) -> bool:
    """Return whether a value is one long word, as a token or an id is."""
    if not re.fullmatch(r"[\w.~+/=%|:-]{12,}", value) or not re.search(r"[A-Za-z]", value):
        return False
    return len(value) >= 20 or bool(re.search(r"\d", value))


def is_example(value: str) -> bool:
    """Return whether a value is the kind of sample that documentation shows."""
    if is_stand_in(value) and not (value[0] in "$<[{" and len(value) > 11 and looks_random(value)):
        return True
    if _SURE_EXAMPLE.search(value):
        return True
    return bool(_EXAMPLE.search(value)) and not any(map(looks_random, re.findall(r"[A-Za-z\d]{16,}", value)))


def is_stand_in(value: str) -> bool:
    """Return whether a value only shows where a secret would go, as `<token>` or `$PASSWORD` does."""
    return bool(_STAND_IN.fullmatch(value))
