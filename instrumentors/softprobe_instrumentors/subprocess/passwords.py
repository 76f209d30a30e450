"""Where well-known programs take a password that no name gives away."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from softprobe_otel.redaction import PASSWORD_ON_STDIN

# Arguments are searched as one text, with NUL between them. A value is a whole argument, is quoted, or is one word.
VALUE = r"""(?:(?<=\0)(?!-)(?P<a>[^\0]+)|"(?P<b>[^"\0]+)"|'(?P<c>[^'\0]+)'|(?!-)(?P<d>[^\s\0"';&|<>()]+))"""
START = r"""(?<![^\s\0"';&|(])"""
READS_PASSWORD = rf"{PASSWORD_ON_STDIN}|--passphrase-fd[ =]0|\bsudo (?:-\w+ )*-\w*S\b"

_GAP = r"[ \t\0]+"
_LATER = r"\b[^;&|\n]*?[\s\0]"  # in the same command
_SOON = r"\b[^;&|\n]{0,2000}?[\s\0]"
_WORD = r"""(?:"[^"\0]*"|'[^'\0]*'|[^\s\0;&|]+)"""
_LAST = r"""(?=[ \t]*(?:\Z|[;&|\n"')]|\d?>))"""
# What may stand before a program. As an argument of most others, its name is only a word.
_LEADS_TO_PROGRAM = (
    r"""\s*(?:\w+=\S*\s+)*["']?(?:[^\s\0]*/)?\Z"""
    r"|.*\b(?:sudo|env|exec|run|ssh|timeout|nice|nohup|xargs|(?:ba|z)?sh)\b"
)
_FARTHEST = 1000
_ANYWHERE = {
    "curl": rf"""\bcurl{_LATER}(?:-[A-Za-z]*[uU]|--user|--proxy-user)[\s\0=]*["']?[^\s\0:"']*:""",
    "mysql mariadb": rf"\b(?:mysql\w*|mariadb[\w-]*){_LATER}-p",
    "sshpass login": rf"\b(?:sshpass|(?:docker|podman|az|oc|helm){_LATER}login)(?:{_LATER})-p[\s\0]?",
    "redis-cli": rf"\bredis-cli{_LATER}-a[\s\0]",
    "pass:": rf"{START}pass:",
}


def _option(flag: str, gap: str = r"[ \t\0=]?") -> str:
    return rf"{_SOON}{flag}{gap}{VALUE}"


def _after_user(option: str, sign: str) -> str:
    return rf"""{_SOON}(?:{option})[\s\0=]*["']?[^\s\0{sign}"']*{sign}{VALUE}"""


_IN_SQL = r"""\b[^|]{0,2000}?(?i:identified (?:with \w+ )?by|password(?: ?=)?) \\?'(?P<a>[^'\0\\]+)"""
_AS_SETTING = (
    rf"{_GAP}config(?:ure)?(?:{_GAP}(?:set|--\w+))*{_GAP}[^\s\0]*(?i:secret_access_key|token|password){_GAP}{VALUE}"
)
_PIPED = (
    r"""[ \t]+(?:-n |["']%s(?:\\n)?["'] )?"""
    + VALUE
    + rf"[ \t]*\| *(?:(?:sudo )?(?:(?:ch|smb|ht)?passwd|kinit)\b|[^;&|\n]*(?:{READS_PASSWORD}))"
)
# Programs, and what follows the name of one of them.
_PROGRAMS = (
    ("mongo mongosh mongodump mongorestore mongoexport mongoimport cqlsh cypher-shell twine", _option("-p")),
    ("useradd usermod", _option("-p")),
    ("cf buildah skopeo nerdctl oras crane", rf"{_SOON}login{_option('-p')}"),
    ("sqlcmd bcp osql zip unzip mosquitto_pub mosquitto_sub ipmitool", _option("-P")),
    ("7z 7za 7zz rar unrar", _option("-h?p", "")),
    ("ldapsearch ldapadd ldapmodify ldapdelete ldapwhoami ldappasswd", _option("-w")),
    ("keytool jarsigner", _option("-(?:src|dest)?storepass", _GAP)),
    ("keytool jarsigner", _option("-(?:src|dest)?keypass", _GAP)),
    ("ssh-keygen", _option("-N", _GAP)),
    ("openssl", _option("-[kK]", _GAP)),
    ("openssl", rf"{_GAP}passwd(?:{_GAP}-(?:salt{_GAP}{_WORD}|(?!in\b|salt\b)\w+))*{_GAP}{VALUE}{_LAST}"),
    ("htpasswd mosquitto_passwd", rf"{_SOON}-[A-Za-z]*b[A-Za-z]*(?:{_GAP}{_WORD}){{1,6}}?{_GAP}{VALUE}{_LAST}"),
    ("redis-cli valkey-cli", rf"{_SOON}(?i:auth)(?:{_GAP}{_WORD})?{_GAP}{VALUE}{_LAST}"),
    ("redis-cli valkey-cli redis-server", _option("--(?:require)?pass", _GAP)),
    ("valkey-cli", _option("-a", _GAP)),
    ("mysqladmin nmcli", _option("password", _GAP)),
    ("rabbitmqctl", rf"{_SOON}(?:add_user|change_password|authenticate_user){_GAP}{_WORD}{_GAP}{VALUE}"),
    ("vault bao", rf"{_GAP}login{_GAP}(?!\w+=){VALUE}"),
    (
        "aws npm yarn pnpm git",
        _AS_SETTING,
    ),
    ("gh", rf"{_GAP}secret{_option('(?:-b|--body)')}"),
    ("curl", _option("--(?:oauth2-bearer|pass)", _GAP)),
    ("http https xh", _after_user("-a|--auth", ":")),
    ("skopeo podman buildah", _after_user("--(?:src-|dest-)?creds", ":")),
    ("smbclient rpcclient", _after_user("-U|--user", "%")),
    ("lftp", _after_user("-u", ",")),
    ("sqlplus expdp impdp", rf"""(?:{_GAP}-\w+)*{_GAP}["']?\w+/(?P<a>[^\s\0@"';&|]+)"""),
    ("psql mysql mariadb sqlcmd", _IN_SQL),
    ("echo printf", _PIPED),
)
_RULES: dict[str, list[str]] = {}
for _names, _rule in _PROGRAMS:
    for _name in _names.split():
        _RULES.setdefault(_name, []).append(_rule)
_NAME = re.compile(r"[\w-]+")
_compiled = functools.cache(re.compile)


def patterns_for(text: str) -> Iterator[tuple[str, re.Pattern[str]]]:
    """Yield a pattern for each password that this command line may hold, with the program that must be run.

    The program is empty for an option that means a password wherever its program is named.
    """
    for signs, before in _ANYWHERE.items():
        if any(sign in text for sign in signs.split()):
            yield "", _compiled(before + VALUE)
    for name in sorted(_RULES.keys() & _NAME.findall(text)):
        for rule in _RULES[name]:
            yield name, _compiled(rf"""(?<![^\s\0"';&|(/]){name}(?=[\s\0]){rule}""")


def is_run(match: re.Match[str]) -> bool:
    """Return whether the program that a pattern of `patterns_for` found is run, and not merely named."""
    before = match.string[max(match.start() - _FARTHEST, 0) : match.start()]
    return bool(_compiled(_LEADS_TO_PROGRAM).match(re.split(r"[;&|(\n]", before)[-1]))
