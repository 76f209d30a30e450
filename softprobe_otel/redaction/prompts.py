"""Prompts that ask for a credential."""

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.values import is_opaque

PASSWORD_ON_STDIN = r"--(?:pass\w*|token)-stdin|--with-token"

_ASKS = lazy_pattern(
    r"(?i)(?:\b|_)(?:(?P<password>pass ?(?:word|phrase|code)|pin)|token|secret|(?:api|access|secret|license)[ _-]?key)"
    r"(?: again| (?:for|of|to) (?:[^:\n]|://)*| ?\([^()\n]*\)| ?\[[^][\n]*])* ?[:>][ \t]*\Z"
)
_NOT_THE_VALUE = lazy_pattern(r"(?i)\by(es)?/no?\b|\b(length|size|hint|name|file|path|number|how|which)\b.*(pass|pin)")
_CHOICE = lazy_pattern(r"(?i)y|n|yes|no|q|quit|exit|skip|\d{1,3}|\s*")
_LONGEST = 200


def is_secret_answer(prompt: str, answer: str) -> bool:
    """Return whether a prompt asks for a credential, and the answer is one."""
    question = prompt[-_LONGEST:].rpartition("\n")[2]
    asks = _ASKS.search(question) if ":" in question or ">" in question else None
    if asks is None or _NOT_THE_VALUE.search(question) or _CHOICE.fullmatch(answer.strip()):
        return False
    return bool(asks["password"]) or is_opaque(answer.strip())
