"""`import` replaces no tape unasked."""

import pytest
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from support.released import CASSETTE


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_tape_is_replaced_only_with_force(tmp_path, whole_folder):
    (cassette := tmp_path / "cassettes" / "run.yaml").parent.mkdir()
    cassette.write_bytes(CASSETTE)
    with sp.episode(tape := tmp_path / "tapes" / "run.tape", instrument=False):
        sp.wrap_tool_call(operation="precious", fn=int)
    before = tape.read_bytes()
    command = ["import", *(str(path.parent if whole_folder else path) for path in (cassette, tape))]
    kept = CliRunner().invoke(main, command)
    assert (kept.exit_code, tape.read_bytes()) == (0 if whole_folder else 2, before)
    assert "exists" in kept.output
    assert CliRunner().invoke(main, [*command, "--force"]).exit_code == 0
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["HTTP_CLIENT"]
