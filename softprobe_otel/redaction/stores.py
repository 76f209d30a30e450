"""Answers of secret managers and cloud APIs, where a credential's field has a name as plain as `value` or `data`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.documents import Documents, unescaped
from softprobe_otel.redaction.findings import Clue, Finding
from softprobe_otel.redaction.formats import compiled
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.secret_names import label_of
from softprobe_otel.redaction.values import is_example, is_mixed_case_key, looks_random


class Store(NamedTuple):
    """One kind of document, in JSON or YAML.

    The search stops at each `mark`, and goes on if `sign` matches around it. `members` are the paths of the
    credentials within the object that has the mark.
    """

    name: str
    mark: str
    sign: str
    members: str
    example: str  # with § for the credential
    is_base64: bool = False
    only_random: bool = False  # the same place also holds settings


_IS = r"""\\*["']? ?: *\\*["']?"""
_CODES = rf"(recovery|backup)_codes{_IS}\["
_KUBERNETES = rf"kind{_IS}Secret(List)?(?![\w.-])"

STORES = (
    Store("Kubernetes Secret", "Secret", _KUBERNETES, r"(items\.)?data\..+", "kind: Secret\ndata:\n  a: §\n", True),
    Store("Kubernetes Secret", "Secret", _KUBERNETES, r"string_?[dD]ata\..+", "stringData:\n  a: §\nkind: Secret\n"),
    Store("Vault", "lease_duration", "", r"data\.data\..+", '{"lease_duration": 0, "data": {"data": {"a": "§"}}}'),
    Store(
        "Vault",
        "lease_duration",
        "",
        r"data\.(?!keys$|.*(id|accessor|ciphertext|signature|certificate|_ca|hmac|serial_number)$)[^.]+",
        '{"lease_duration": 60, "data": {"a": "§"}}',
        only_random=True,
    ),
    Store(
        "AWS parameter", "SecureString", rf"Type{_IS}SecureString", "Value", '{"Type": "SecureString", "Value": "§"}'
    ),
    Store(
        "AWS KMS",
        "arn:aws:kms",
        rf"KeyId{_IS}arn",
        r"\w*Plaintext",
        '{"KeyId": "arn:aws:kms:1", "Plaintext": "§"}',
        True,
    ),
    Store("AWS KMS", "CiphertextBlob", "", r"\w*Plaintext", '{"CiphertextBlob": "a", "Plaintext": "§"}', True),
    Store(
        "Google Secret Manager",
        "/secrets/",
        rf"name{_IS}projects/[\w/-]+/secrets/",
        r"payload\.data",
        '{"name": "projects/1/secrets/a/versions/1", "payload": {"data": "§"}}',
        True,
    ),
    Store(
        "Azure Key Vault",
        "/secrets/",
        rf"id{_IS}https://[\w.:-]+/secrets/",
        "value",
        '{"value": "§", "id": "https://a.vault.azure.net/secrets/b/1"}',
    ),
    Store("Azure key", "keyName", rf"keyName{_IS}", "value", '{"keyName": "key1", "value": "§"}', only_random=True),
    Store("Vault", "secret_id_accessor", "", "secret_id", '{"secret_id": "§", "secret_id_accessor": "a"}'),
    Store(
        "Azure key",
        "key2",
        rf"key2{_IS}[0-9a-f]{{30}}",
        "key[12]",
        '{"key1": "§", "key2": "%s"}' % ("0" * 32),
        only_random=True,
    ),
    Store(
        "Elasticsearch key",
        "encoded",
        rf"api_key{_IS}[^{{}}]+encoded{_IS}",
        "encoded",
        '{"api_key": "", "encoded": "§"}',
    ),
    Store("Consul", "AccessorID", "", "SecretID", '{"AccessorID": "a", "SecretID": "§"}'),
    Store("private JWK", "kty", rf"kty{_IS}(RSA|EC|OKP|oct)", "[dkpq]|d[pq]|qi", '{"kty": "oct", "k": "§"}', True),
    Store("recovery code", "y_codes", _CODES, "recovery_codes", '{"recovery_codes": ["§"]}'),
    Store("recovery code", "p_codes", _CODES, "backup_codes", '{"backup_codes": ["§"]}'),
    Store("1Password", "CONCEALED", rf"type{_IS}CONCEALED", "value", '{"type": "CONCEALED", "value": "§"}'),
    Store(
        "Terraform output", "sensitive", rf"sensitive{_IS}[tT]rue", r"value(\..+)?", '{"sensitive": true, "value": "§"}'
    ),
    Store("masked variable", "masked", rf"masked{_IS}[tT]rue", "value", '{"value": "§", "masked": true}'),
)


_SETTING = lazy_pattern(
    r"(?i)(user(_?name)?|login|host(name)?|port|engine|(db_?)?name|database|db|region|ur[il]|endpoint|type|namespace"
    r"|identifier|arn|email|env(ironment)?|bucket|schema|version|\.crt|description|client_?id|project_?id)$"
)


def read_store(store: Store, documents: Documents, at: int) -> Iterator[Finding]:
    """Yield the credentials of the document whose mark begins at `at`."""
    if store.sign:
        signs = compiled(store.sign).finditer(documents.data, max(at - 160, 0), at + 40)
        if not (sign := next((sign for sign in signs if sign.start() <= at <= sign.end()), None)):
            return
        at = sign.start()
    for path, start, end in documents.around(at):
        if re.fullmatch(store.members, path):
            name = path.rpartition("ata.")[2] if "ata." in path else store.name
            for found in stored_value(documents, name, start, end, is_base64=store.is_base64):
                if not store.only_random or (len(found.value) >= 12 and looks_random(found.value)):
                    yield found


def stored_value(documents: Documents, name: str, start: int, end: int, *, is_base64: bool) -> Iterator[Finding]:
    """Yield what a secret manager has kept. If that is a JSON object it stays one, for the program will parse it."""
    spans = [(name, start, end)]
    if members := documents.object_at(start):
        spans = [(member.path, member.start, member.end) for member in members if member.end <= end]
    for key, first, last in spans:
        value = unescaped(documents.data[first:last], documents.depth_at(first))
        is_setting = _SETTING.search(key) and not label_of(key) and (is_base64 or not is_mixed_case_key(value, 20))
        if MARK not in value and not is_example(value) and not re.fullmatch(r"\d{0,3}|(secret|s)_[0-9a-f]+", value):
            yield Finding(first, last, key, value, Clue.BASE64 if is_base64 else Clue.LABEL, not is_setting)
