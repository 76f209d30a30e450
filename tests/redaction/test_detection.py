"""The tables' own examples, credentials as people write them, and ordinary data that resembles them."""

import base64
import json
import random
import re
import string
import time

import pytest
from hypothesis import given, strategies as st

from softprobe_otel.redaction.detection import STATEMENTS
from softprobe_otel.redaction.formats import FORMATS, INFIX_FORMATS
from softprobe_otel.redaction.replacements import Literals
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secret_names import NAMES, is_secret_variable, label_of
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.stores import STORES
from softprobe_otel.redaction.values import ORDINARY_FORMS
from softprobe_otel.tape.fields import Fields

KEY, HEX, PASSWORD = "Zq7Lm2Xv9Rt4Kp8Wd3Hn6Yc5", "9f86d081884c7d659a2feaa0c55ad015", "Harbor4821!x"
ALPHABETS = {
    "": string.ascii_letters + string.digits,
    "x": "0123456789abcdef",
    "d": string.digits,
    "U": string.ascii_uppercase + string.digits,
    "a": string.ascii_letters,
}
# As a file holds it, as a tool's result does, and as the arguments of a model's tool call do.
WRAPPERS = [str, lambda text: json.dumps({"output": text, "z": 1}), lambda text: json.dumps([json.dumps({"a": text})])]


def scrubbed(text):
    return Scrubber(Secrets(Fields([]))).scrub_text(text)


def assert_only_it_goes(template, secret):
    for wrap in WRAPPERS:
        result = scrubbed(wrap(template.replace("§", secret)))
        assert re.sub(r"__secret_\w+?__", "§", result) == wrap(template).replace("\\\\u00a7", "§").replace(
            "\\u00a7", "§"
        )


@pytest.mark.parametrize("row", [*FORMATS, *INFIX_FORMATS], ids=lambda row: row.example[:24])
def test_each_format_finds_its_example(row):
    draw = random.Random(row.example)
    for wrap in WRAPPERS * 10:
        parts = []

        def fill(match, parts=parts):
            parts.append("".join(draw.choices(ALPHABETS[match[2]], k=int(match[1]))))
            return parts[-1]

        key = re.sub(r"\{(\d+)([xdUa]?)\}", fill, row.example)
        result = scrubbed(wrap(f"first\n{key} last"))
        assert parts[-1] not in result
        assert "first" in result
        assert " last" in result


@pytest.mark.parametrize(("label", "example"), [(label, example) for label, _, example in NAMES])
def test_each_name_has_its_label(label, example):
    assert label_of(example) is label


@pytest.mark.parametrize("example", [row[-1] for row in STATEMENTS])
def test_each_statement_loses_its_credential(example):
    assert_only_it_goes(example, KEY * 2 + "==" if "code=" in example else HEX if "appid" in example else KEY)


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
def test_each_store_loses_its_credential(store):
    stored = base64.b64encode(KEY.encode()).decode() if store.is_base64 else KEY
    if not store.is_base64:
        assert_only_it_goes(store.example, KEY if store.only_random else "opensesame")
    for wrap in WRAPPERS:
        assert stored not in scrubbed(wrap(store.example.replace("§", stored)))


@pytest.mark.parametrize("value", [example for *_, example in ORDINARY_FORMS])
@pytest.mark.parametrize("name", ["password", "api_key", "access_token"])
def test_each_ordinary_form_stays(name, value):
    for text in (json.dumps({name: value}), f"{name}: {value}\n", f'{name} = "{value}"'):
        assert scrubbed(text) == text


FOR_PASSWORDS = [
    "[db]\npassword    = §\nport = 1\n",
    "password\t=\t§ ; old\n",
    'PASSWORD: Final[str] = "§"',
    "const password: string = '§';",
    'var password string = "§"',
    'password := "§"',
    "['password' => '§']",
    "$db_pass = '§';",
    "define('DB_PASSWORD', '§');",
    'os.environ["DB_PASSWORD"] = "§"',
    'os.getenv("DB_PASSWORD", "§")',
    'config.setPassword("§");',
    'password=SecretStr("§")',
    "db:\n  password: §  # rotate\n  user: a\n",
    "db:\n  password: >-\n    §\n",
    "db:\n  password:\n    value: §\n",
    "env:\n  - name: DB_PASSWORD\n    value: §\n",
    'env:\n  - value: "§"\n    name: DB_PASSWORD\n  - name: A\n    value: b1234567\n',
    "environment:\n  - MYSQL_ROOT_PASSWORD=§\n",
    '[{"name": "A", "value": "b1234567"}, {"name": "DB_PASSWORD", "value": "§"}]',
    '[{"Value": "§", "Type": "String", "Name": "/prod/db/password"}]',
    '{"ParameterKey": "DBPassword", "ParameterValue": "§"}',
    "{'name': 'db_password', 'type': 'text', 'value': '§'}",
    '{"DB_PASSWORD": {"raw": "§", "note": ""}}',
    '<add key="SmtpPassword" value="§" />',
    '<input value="§" name="password">',
    "<property><name>db.password</name><value>§</value></property>",
    "<key>Password</key>\n\t<string>§</string>",
    "<password><![CDATA[§]]></password>",
    '<wsse:Password Type="text">§</wsse:Password>',
    '<user name="a" password="§"/>',
    'variable "db_password" {\n  default = "§"\n}',
    "spring.datasource.password=§\n",
    "jdbc:postgresql://db/app?user=app&password=§&ssl=true",
    "jdbc:sqlserver://db;user=a;password=§;encrypt=true",
    "Driver={SQL Server};Uid=a;Pwd={§};",
    "host=db password=§ sslmode=require",
    "redis://:§@cache:6379/0",
    "ENV DB_PASSWORD §\n",
    "requirepass §\n",
    "machine a.example login zoe password §\n",
    "CREATE USER a WITH PASSWORD '§';",
    "docker run -e POSTGRES_PASSWORD=§ postgres",
    "['psql', '--password', '§']",
    "The password for zoe is §.",
    "**Password:** `§`",
    "| password | § |",
    "user,password,role\nzoe,§,admin\n",
    " user | password\n------+---------\n zoe  | §\n",
    "    12\tDB_PASSWORD_2=§\n",
    '{"user": "a", "pwd": "§"}',
    '{"pass": "§"}',
    'password = """§"""',
    "password:\n  §\n",
    '{"SecretString": "{\\"username\\":\\"app\\",\\"port\\":5432,\\"anything\\":\\"§\\"}"}',
    "apiVersion: v1\nkind: Secret\nmetadata:\n  name: shop1234\nstringData:\n  username: app\n"
    "  db: a\n  x: §\n---\ndata:\n  y: b1234567\n",
]
FOR_KEYS = [
    "token: §\n",
    "  oauth_token: §\n",
    'token = "§"',
    "OPENAI_KEY_2=§\n",
    "API_KEY_BACKUP=§\n",
    "SECRET_KEY_BASE=§\n",
    "Your API key: §\n",
    "//registry.example/:_authToken=§\n",
    '{"github_token": "§"}',
    '{"token": "§", "expires_at": 1}',
    '{"api_keys": ["§", "§"]}',
    "api_keys:\n  - §\n  - §\n",
    '{"Authorization": ["Bearer §"]}',
    '[["x-api-key", "§"]]',
    "Authentication: Bearer §\r\n",
    "Cookie: lang=en-GB; sid=§\r\n",
    "Set-Cookie: session=§; Path=/a1b2c3d4e5\r\n",
    "https://a.example/f?sv=2024-05-04&sig=§&sp=r",
    "https://a.example/f?Expires=1&Signature=§",
    "https://a.example/reset?token=§",
    "https://a.example/?u=https%3A%2F%2Fb%3Faccess_token%3D§%26a",
    "https://a.example/api_key/§/items",
    "Endpoint=sb://a/;SharedAccessKeyName=send;SharedAccessKey=§",
    "Access key ID,Secret access key\nzoe,§\n",
]


@pytest.mark.parametrize("template", FOR_PASSWORDS)
def test_a_password_as_people_write_it(template):
    for secret in (KEY, HEX, PASSWORD):
        assert_only_it_goes(template, secret)


@pytest.mark.parametrize("template", FOR_KEYS)
def test_a_key_as_people_write_it(template):
    for secret in (KEY, HEX):
        assert_only_it_goes(template, secret)


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("SECRET_KEY = '§'", "django-insecure-ab#k(v!x@9z$q+w1m^r7&e3)t5y_u"),
        ("password: §\n", "qzvkxwplmrtbh"),
        ("password: §\n", "correct-horse-battery"),
        ("password: §\n", "k(v!x@9z$q)"),
        ('{"password": "§"}', "sunshine"),
        ('{"passphrase": "§"}', "correct horse battery staple"),
        ('{"secondaryKey": "§"}', "/" + KEY * 2 + "+a="),
        ("AccountName=a;AccountKey=§;EndpointSuffix=b", "/" + KEY * 2 + "/a=="),
        ("postgres://a:§@db/b", "p@ss#w0rd"),
        ('{"auths": {"a": {"auth": "§"}}}', "em9lOkhhcmJvcjQ4MjEheA=="),
    ],
)
def test_awkward_values(template, secret):
    assert_only_it_goes(template, secret)


ORDINARY = [
    *(
        json.dumps({name: value}, ensure_ascii=False)
        for name, values in {
            "password": "Passwort|Mot de passe|Contraseña|パスワード|Senha|Password|TEXT|bcrypt|auth.password.label"
            "|too_short|Must have 8 characters|********|Optional[str]|db-password|#password|required|min:8|\\d{4}+",
            "confirm_password": "Bestätigen|Repeat password|Confirmer",
            "api_key": "API-Schlüssel|Clé API|OPENAI_API_KEY|not-set|header|2027-01-04T10:00:00Z|lm-studio",
            "license_key": "mit|gpl-3.0|bsd-3-clause|unlicense|other",
            "private_key": "~/.ssh/id_ed25519|id_rsa|C:\\keys\\a1.ppk",
            "secret": "db-creds-v2|tls",
            "primaryKey": f"id|user_id|{HEX}|123e4567-e89b-12d3-a456-426614174000",
            "public_key": KEY,
            "signature": KEY * 4,
            "thoughtSignature": KEY * 4,
            "token": "Hello| world|0x6B175474E89094C44Da98b954EedeAC495271d0F",
            "key": f"{KEY}|reports/2027/{HEX}.csv",
            "ContinuationToken": KEY,
            "password_changed_at": "20270104T1000",
            "api_key_id": KEY,
            "authentication": "oauth2|none",
            "pwd": "/home/zoe/app2",
            "pass": "first|2nd",
            "cookie": "currency=EUR; theme=solarized-dark; tz=Europe/Berlin",
            "next": f"https://a.example/items?token={KEY}",
        }.items()
        for value in values.split("|")
    ),
    json.dumps({"items": [], "token": KEY, "has_more": True}),
    '{"prompt": "Enter password:", "other": "abc12345"}',
    '{"required": ["password", "address2"], "password": {"type": "string", "minLength": 8}}',
    'password = input("Password: ") + "abc12345"',
    "def login(user, password: str = None, token: Optional[Token2] = None): ...",
    "self.password = password1\nconnect(\n    password=new_password2,\n    token=self.token,\n)",
    "password = value\nkey = sha256_hex(data)\ntoken = tokens[0]\n",
    "password: the password to use\npassword: str\n",
    "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      name: shop-db1\n      key: password\n"
    "- name: B\n  value: b1234567\n",
    "kind: ConfigMap\ndata:\n  a: YWJjZGVm\n---\nkind: SecretStore\ndata:\n  a: YWJjZGVm\n",
    "A password of 12 characters, a token of 256-bit strength, and a key in UTF-8. Bearer authentication is used.",
    "name,password_age,key\nzoe,90d,abc12345\n",
    "https://a.example:8080/@zoe https://a.example/keys/" + KEY,
    "task-1234567890abcdefghij-sk-learn-is-a-library-for-machine-learning AKIAIOSFODNN7EXAMPLE",
    "tests passed: 1234abcd, bypass=route66a, compass: north2east, author: Zq7Lm2Xv9Rt4Kp8W",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_data_stays(text):
    for wrap in WRAPPERS:
        assert scrubbed(wrap(text)) == wrap(text)


def test_a_kubernetes_secret_still_decodes_and_its_content_is_known():
    encoded = base64.b64encode(PASSWORD.encode()).decode()
    secret = {"data": {"db": "c2hvcA==", "x": encoded}, "kind": "Secret"}
    result = json.loads(scrubbed(json.dumps([secret, f"I read {PASSWORD}"], indent=2)))
    shown = base64.b64decode(result[0]["data"]["x"]).decode()
    assert shown.startswith("__secret_")
    assert result[1] == f"I read {shown}"
    assert scrubbed(json.dumps(result)) == json.dumps(result)


@pytest.mark.parametrize("secret", ["sunshine", "abc", "1234", "password"])
def test_a_known_secret_goes_after_its_own_name_and_stays_in_prose(secret, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret)
    (secrets := Secrets(Fields([]))).refresh()
    text = "{0} days\nrun DB_PASSWORD={1} now\n{{'DB_PASSWORD': '{1}'}}"
    shown = Scrubber(secrets).scrub_text(text.format(secret, secret))
    assert shown == text.format(secret, "__secret_env_DB_PASSWORD__")


@pytest.mark.parametrize("name", ["OPENAI_KEY_2", "OPENAI_KEY2", "GROQ_KEY_BACKUP", "DB_PW", "SSHPASS", "APITOKEN"])
def test_more_variables(name):
    assert is_secret_variable(name, KEY)
    assert not is_secret_variable(name + "_FILE", "keys/a1b2c3d4e5f6")


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=12), st.binary(max_size=20))
def test_literals_are_all_found_however_they_were_batched(literals, filler):
    table, data = Literals(), filler.join(literals)
    for count, literal in enumerate(literals, 1):
        table.add(literal, b"")
        expected = {
            (at, at + len(one)) for one in literals[:count] for at in range(len(data)) if data.startswith(one, at)
        }
        assert {edit[:2] for edit in table.find(data)} == expected


PIECES = [
    piece for template in FOR_PASSWORDS + FOR_KEYS for piece in re.split(r"(?<=[\s:=,])", template.replace("§", KEY))
]


@given(st.lists(st.sampled_from([*PIECES, "é", "\\", '"', "'"]), max_size=20).map("".join))
def test_json_stays_valid_whatever_its_strings_hold(text):
    assert json.loads(scrubbed(json.dumps({"a": text, "password_hint": text, "z": 1})))["z"] == 1


@pytest.mark.parametrize(
    "unit",
    [
        *("password=", "password,", 'password="', "name: password\n", '"name":"password",', "kind: Secret\n"),
        *('"lease_duration":1,', "curl ", "a://b@c", "sk-", "eyJ", "-----BEGIN PRIVATE KEY-----", '"password":{"a":'),
        *("a,password\n", "cookie: a=b; ", "hf_", "EAA", "mysql ", '"api_keys":["a",', "Bearer "),
    ],
)
@pytest.mark.slow
def test_cost_grows_linearly_with_repeated_marks(unit):
    def cost(count):
        began = time.process_time()
        scrubbed("{" + unit * count)
        return time.process_time() - began

    assert cost(4_000) < 8 * cost(1_000) + 0.05


@pytest.mark.parametrize("template", ["> Authorization: Basic §", "api_key: §\nregion: eu"])
def test_the_padding_of_base64_is_not_taken_for_an_assignment_after_a_type(template):
    assert_only_it_goes(template, KEY[:-1] + "=")


@pytest.mark.parametrize("seed", range(3))
def test_compressed_bytes_stay_although_they_spell_a_short_name(seed):
    noise = random.Random(seed).randbytes(10_000_000)
    assert re.search(rb"(?i)pw[=:|]", noise)
    assert Scrubber(Secrets(Fields([]))).find(noise, is_json=False) == []


@pytest.mark.parametrize("setting", [b"pw=Tr0ub4dor&3x\n", b"password=Tr0ub4dor\xe4\n", b"password=Tr0ub4dor\x81\x02 "])
def test_a_password_among_compressed_bytes_goes(setting):
    noise = random.Random(0).randbytes(1000)
    assert b"Tr0ub4dor" not in Scrubber(Secrets(Fields([]))).scrub(noise + b"\n" + setting + noise)


@pytest.mark.slow
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_an_encoded_attachment_stays_although_it_spells_a_prefix(encode):
    text = encode(random.Random(0).randbytes(10_000_000)).decode()
    assert [len(scrubbed(wrap(text))) for wrap in WRAPPERS[:2]] == [len(wrap(text)) for wrap in WRAPPERS[:2]]
