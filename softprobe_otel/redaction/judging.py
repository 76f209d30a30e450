"""Decides whether the value after a credential's name is a credential."""

import enum
import re
import string

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.placeholders import MARK, is_encoded_placeholder
from softprobe_otel.redaction.secret_names import Label, is_password, is_secret_variable, snake_case
from softprobe_otel.redaction.values import (
    has_ordinary_form,
    is_distinctive,
    is_dummy,
    is_example,
    is_fixture,
    is_mixed_case_key,
    is_opaque,
    is_wording,
    looks_random,
    says_password,
)


class Syntax(enum.Enum):
    """How a value is joined to its name. The looser the join, the more the value itself must show."""

    LITERAL = enum.auto()  # password = "…", <password>…</password>
    ENVIRONMENT = enum.auto()  # PASSWORD=… on a line of its own, or in a connection string
    QUERY = enum.auto()  # ?password=…
    LINE = enum.auto()  # password: … on a line of its own
    INLINE = enum.auto()  # password=… in a log or in code
    NEARBY = enum.auto()  # the password is …, ("password", "…"), a column of a table


_WHOLE = (Syntax.LITERAL, Syntax.ENVIRONMENT, Syntax.QUERY)
_SAME_LENGTH_STAND_IN = lazy_pattern(r"(secret|s)_[0-9a-f]+")
_EXPRESSION = lazy_pattern(
    r"[-*&!~($]*([A-Za-z_][\w.]*)(?:[(\[{]|\|\||&&)[^!@#$^~]*"
    r"|[(\[{].*|[*&!-]+[A-Za-z_][A-Za-z_.]*\d?|0x[0-9a-fA-F]{1,8}"
)
_IDENTIFIER = lazy_pattern(r"[A-Za-z_]*(25519|448|256|384|512|64|32|(?<=[A-Z])\d(?=[A-Z])|\d$)?[A-Za-z_]*")
_CLASS_OR_ATTRIBUTE = lazy_pattern(r"[\w.]*(Private|Secret|Signing)Key\w*\(?|(self|cls|os|settings|config)\.[\w.]+")
_ABOUT_CREDENTIALS = lazy_pattern(r"(?i)pass|pw|key|token|secret|auth|cred|_")
_GPG_KEY_ID = lazy_pattern(r"[0-9A-F]{16}|[0-9A-F]{40}")
_JOINED_WORDS = lazy_pattern(r"[a-z]{3,}(-[a-z]{3,}){3,}")  # as password managers make them
_CHOSEN_SECRET = lazy_pattern(r"(secret|pass|pw)$")
_NEVER_WORDS = lazy_pattern(r"(license|access|private|master|signing|encryption|shared|account|admin)_keys?$|tion$")


def is_credential(label: Label, name: str, value: str, syntax: Syntax) -> bool:
    """Return whether a value is a credential, and no type, reference, example, message or piece of code."""
    if len(value) < 3 or MARK in value or _SAME_LENGTH_STAND_IN.fullmatch(value) or _is_code(value, syntax):
        return False
    if is_encoded_placeholder(value):
        return False
    if label is Label.UNCLEAR and syntax is not Syntax.ENVIRONMENT and len(value) < 8:
        return False
    if is_example(value) or has_ordinary_form(value) or is_dummy(value) or is_fixture(value):
        return False
    if name.lower().endswith("signingkey") and name.islower() and _GPG_KEY_ID.fullmatch(value):  # in git's settings
        return False
    is_random = " " not in value and value.isascii() and looks_random(value)
    words = snake_case(name)
    if words.endswith("mnemonic") and value.count(" ") < 11:  # an assembler has them too
        return False
    if label is Label.PASSWORD:
        return is_random or _is_chosen(value, syntax, is_phrase=words.endswith(("phrase", "mnemonic")))
    if label in (Label.CREDENTIAL, Label.STORED):
        return is_random or _is_weak_key(words, value, syntax)
    if value.upper().startswith(string.ascii_uppercase):
        return False
    if name.isupper() and "-" not in name and syntax is not Syntax.NEARBY:
        is_set = syntax is Syntax.ENVIRONMENT and is_distinctive(value) and not is_wording(value)
        return (is_random or is_set) and (is_secret_variable(name, value) or is_mixed_case_key(value, 32))
    if label is Label.LIKELY:
        if _CHOSEN_SECRET.search(words) and not re.fullmatch(r"[a-z\d]+([-_.][a-z\d]+)+|[A-Za-z]+\d?", value):
            return is_random or (_is_mixed(value) and _is_chosen(value, syntax))
        return is_random and len(value) >= (20 if syntax is Syntax.NEARBY else 12) and not value.startswith("0x")
    if syntax is Syntax.QUERY:
        return is_random and is_opaque(value) and len(value) >= 16
    return words.rstrip("_12").endswith(("key", "key_string", "key_data")) and is_mixed_case_key(
        value, 20 if syntax is not Syntax.NEARBY else 32
    )


def is_data_in_request(name: str, value: str) -> bool:
    """Return whether a request's field only describes a credential, as a schema or a translation does.

    To send a value under such a name is to use it, so a doubt counts against it: a password may look like a date.
    """
    if re.search(r"(?i)(authorization|authentication|cookie)$", name) or MARK in value:
        return False
    if is_password(name):
        is_described = re.match(r"[a-z ]+[(\[]|[A-Z]+\(\d|~?/\w+/|\$\{|\{\{|\w+://", value) and has_ordinary_form(value)
        return bool(is_described) or (is_wording(value) and says_password(value))
    return (has_ordinary_form(value) and not re.fullmatch(r"[A-Za-z_][\w.]*", value)) or (
        " " in value and is_wording(value)
    )


def _is_code(value: str, syntax: Syntax) -> bool:
    """Source code puts expressions and the names of variables after the same labels."""
    if syntax is Syntax.LITERAL:
        return False
    if (call := _EXPRESSION.fullmatch(value)) and not looks_random(call[1] or value.lstrip("*&!-")):
        return True
    if syntax in _WHOLE:
        return False
    if _CLASS_OR_ATTRIBUTE.fullmatch(value) or (syntax is Syntax.NEARBY and re.search(r"\w=[^=]|[({]|^@", value)):
        return True
    is_name = _IDENTIFIER.fullmatch(value) and _ABOUT_CREDENTIALS.search(value)
    return bool(is_name) and not (len(value) >= 16 and looks_random(value))


def _is_mixed(value: str) -> bool:
    return bool(re.search(r"[^\W\d_]", value) and re.search(r"[\d!@#$%^&*+?~]", value.rstrip("?").lstrip("#")))


def _is_chosen(value: str, syntax: Syntax, *, is_phrase: bool = False) -> bool:
    """Return whether a person may have chosen the value as a password."""
    if " " in value:
        words = value.split()
        if syntax not in (Syntax.LITERAL, Syntax.LINE, Syntax.ENVIRONMENT):
            return False
        if len(words) >= 12 and is_phrase and value.replace(" ", "").isalpha() and value.islower():
            return True  # a recovery phrase, whose words may be any
        is_plain = value.islower() and len(words) >= (3 if is_phrase else 4) and value.replace(" ", "").isalpha()
        is_meant = (is_plain and (is_phrase or syntax is Syntax.LITERAL)) or any(map(_is_strong_word, words))
        return (is_meant or (is_phrase and syntax is Syntax.LITERAL)) and not is_wording(value)
    if _is_mixed(value):
        if re.fullmatch(r"(?i)(new_?|id_)?pass(word)?_?\d", value) and syntax is Syntax.NEARBY:
            return False
        if syntax is Syntax.NEARBY:
            return _is_strong_word(value)
        return len(value) >= (4 if syntax in _WHOLE else 6)
    if syntax not in _WHOLE and syntax is not Syntax.LINE:
        return bool(_JOINED_WORDS.fullmatch(value)) and not is_wording(value)
    if value.isdigit():
        return len(value) >= 4 + 2 * (syntax is Syntax.LINE)
    # With a capital, a lone word is more often a form's label or a type.
    is_label = re.fullmatch(r"[A-Z][a-z]+[.:?]?|[A-Z]+|\W+|[#.].*", value) or (
        syntax is Syntax.LINE and not value.islower()
    )
    return len(value) >= (4 if syntax in _WHOLE else 6) and not is_label and not is_wording(value)


def _is_strong_word(word: str) -> bool:
    """Unlike `utf-8`, `2FA`, `3.11` or `address2`, which prose and lists of fields have too."""
    is_plain = re.fullmatch(r"[A-Za-z_]+\d|[A-Za-z]+[!?*]+|\d+-?[a-z-]+|[a-z]+-\d+|[A-Z]+-?\d+", word)
    return len(word) >= 7 and _is_mixed(word) and not is_plain and not has_ordinary_form(word)


def _is_weak_key(words: str, value: str, syntax: Syntax) -> bool:
    """Return whether a value that does not look random may still be a key or a token, as a self-hosted one is."""
    if " " in value or syntax is Syntax.NEARBY or words.endswith(("authorization", "authentication")):
        return False
    if re.search(r"[A-Za-z]", value) and re.search(r"\d", value):
        return len(value) >= (4 if syntax is Syntax.LITERAL else 8)
    if value.isdigit():
        return len(value) >= 10
    is_words = syntax in _WHOLE or (syntax is Syntax.LINE and "-" in value)
    return is_words and not _NEVER_WORDS.search(words) and len(value) >= 8 and _is_chosen(value, syntax)
