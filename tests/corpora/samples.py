"""Draws samples from the templates in the folders beside this file.

A template starts with a line `== kind [route argument]`, and its text follows, on the next lines or after ` :: `.
Without a route, the seeds take turns among the routes for any text. In the text,

    ‹hex:32›    is drawn at random: an alphabet and a length, or one of the functions of `Draws`
    «hex:32»    is drawn likewise, and is a credential, which must stay off the tape
    «again»     is the last credential once more

So no key stands whole in the source.
"""  # noqa: RUF002

import base64
import json
import random
import re
import string
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

TEXT_ROUTES = ("tool", "response", "file", "prompt")
ALPHABETS = {
    "digits": string.digits,
    "hex": "0123456789abcdef",
    "HEX": "0123456789ABCDEF",
    "letters": string.ascii_letters,
    "lower": string.ascii_lowercase + string.digits,
    "upper": string.ascii_uppercase + string.digits,
    "b32": string.ascii_uppercase + "234567",
    "bech32": "QPZRY9X8GF2TVDW0S3JN54KHCE6MUA7L",
    "b62": string.ascii_letters + string.digits,
    "b64": string.ascii_letters + string.digits + "+/",
    "url64": string.ascii_letters + string.digits + "-_",
}
WORDS = """walrus maple tundra falcon pepper violet harbor cactus marble otter lantern quartz saddle meadow copper
juniper badger tulip glacier mango""".split()  # noqa: SIM905
OWNERS = ["", "", "db", "smtp", "admin", "billing", "redis", "ldap_bind", "acme", "prod", "partner", "warehouse"]
PASSWORD_NAMES = ["password", "password", "password", "passwd", "passphrase", "db_pass", "db_pwd", "root_password"]
KEY_NAMES = """api_key apikey api_token api_secret secret_key client_secret access_token auth_token refresh_token
app_secret signing_key signing_secret webhook_secret encryption_key master_key private_token consumer_secret
secret_access_key session_secret jwt_secret bearer_token shared_secret""".split()  # noqa: SIM905

_HEADING = re.compile(r"^== (.+?)(?: \[(\w+) ?([^\]]*)\])?(?: :: |\n)", re.M)
_DRAW = re.compile(r"([\u2039«])(.+?)[\u203a»]")


class Sample(NamedTuple):
    kind: str
    route: str
    argument: str  # a file's name
    text: str
    credentials: list[str]


class Draws:
    """The random parts of one sample. `name` and `secret` go together: a password's, or a key's."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_password = self.random.random() < 0.5

    def draw(self, what):
        name, _, argument = what.partition(":")
        if name in ALPHABETS:
            return "".join(self.random.choices(ALPHABETS[name], k=int(argument)))
        return getattr(self, name)(*filter(None, [argument]))

    def any(self, choices):
        return self.draw(self.random.choice(choices.split()))

    def pick(self, choices):
        return self.random.choice(choices.split("|"))

    def name(self, style="snake"):
        ending = self.random.choice(PASSWORD_NAMES if self.is_password else KEY_NAMES)
        words = f"{self.random.choice(OWNERS)}_{ending}".strip("_").split("_")
        pascal = "".join(map(str.title, words))
        styles = {"snake": "_".join(words), "kebab": "-".join(words), "dotted": ".".join(words), "pascal": pascal}
        return (styles | {"upper": "_".join(words).upper(), "camel": pascal[0].lower() + pascal[1:]})[style]

    def secret(self):
        return self.password() if self.is_password else self.key()

    def key(self):
        return self.any("hex:32 hex:40 hex:64 b62:24 b62:32 b62:48 url64:43 lower:32 upper:24 uuid bytes:32")

    def password(self):
        """Return one that needs no quotes in most formats."""
        return self.any("b62:12 b62:16 b62:24 lower:14 chosen chosen punctuated hyphenated")

    def chosen(self):
        first, second = self.random.sample(WORDS, 2)
        return first.title() + self.pick(f"{second}|{second.title()}|_{second}") + self.any("digits:2 digits:4")

    def punctuated(self, marks="!*_-+^~"):
        return "".join(self.draw(f"b62:{length}") + self.random.choice(marks) for length in (3, 5, 4)) + self.draw(
            "b62:3"
        )

    def symbols(self):
        """Return a password that needs quotes."""
        return self.punctuated("@#$%&(){}[]<>;,=?/|:")

    def hyphenated(self):
        return "-".join(self.random.sample(WORDS, 4))

    def phrase(self):
        return " ".join(self.random.sample(WORDS, 4))

    def uuid(self):
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def bytes(self, count):
        return base64.b64encode(self.random.randbytes(int(count))).decode()

    def base64(self, what):
        return base64.b64encode(self.draw(what).encode()).decode()

    def quoted(self, what):
        return quote(self.draw(what), safe="")

    def basic(self):
        return base64.b64encode(f"deploy:{self.password()}".encode()).decode()

    def claims(self, algorithm="HS256"):
        """Return a JWT's header and claims, without its signature."""
        parts = {"alg": algorithm, "typ": "JWT"}, {"sub": self.uuid(), "iat": 1767225600, "exp": 1767229200}
        encoded = (base64.urlsafe_b64encode(json.dumps(part, separators=(",", ":")).encode()) for part in parts)
        return ".".join(part.decode().rstrip("=") for part in encoded)


def templates(corpus):
    for path in sorted(Path(__file__).with_name(corpus).glob("*.txt")):
        parts = _HEADING.split(path.read_text(encoding="utf-8"))[1:]
        for kind, route, argument, text in zip(*[iter(parts)] * 4, strict=True):
            yield f"{path.stem}: {kind}", route, argument or "", text.rstrip("\n")


def samples(corpus, seeds):
    """Yield one sample of each kind for each seed."""
    for kind, route, argument, template in templates(corpus):
        first = random.Random(kind).randrange(len(TEXT_ROUTES))
        for seed in seeds:
            text, credentials = _fill(template, Draws(f"{kind} {seed}"))
            yield Sample(kind, route or TEXT_ROUTES[(first + seed) % len(TEXT_ROUTES)], argument, text, credentials)


def _fill(template, draws):
    credentials = []

    def drawn(found):
        if found[2] == "again":
            return credentials[-1]
        value = draws.draw(found[2])
        if found[1] == "«":
            credentials.append(value)
        return value

    return _DRAW.sub(drawn, template), credentials
