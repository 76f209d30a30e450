import pytest

from softprobe_otel.redaction.secret_names import hides_variable
from softprobe_otel.tape.fields import Fields


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("SHOP_API_KEY", "made-up-4f9c2a7b", True),
        ("SHOP_API_KEY", " ", False),
        ("TENANT_EU", "acme", True),
        ("TENANT_EU", "", False),
        ("TENANT_EU", " \n", False),
        ("SORT_KEY", "created-at-2", False),
        ("REGION", "made-up-4f9c2a7b", False),
    ],
)
def test_a_variable_is_hidden_by_its_own_name_or_by_redact_unless_it_is_blank(name, value, hidden):
    assert hides_variable(Fields(["env:TENANT_*"]), name, value) is hidden
