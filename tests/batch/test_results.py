from softprobe_otel.batch.results import Result, without_secrets


def test_a_key_that_the_program_prints_is_not_in_its_result(monkeypatch):
    monkeypatch.setenv("DESK_API_KEY", key := "k7Qw" + "9Zp2Lx4Rt8Vb")
    result = without_secrets(Result(tape="a", status="failed", stdout=f"using {key} now", stderr=key), ())
    assert key not in result.stdout + result.stderr
    assert result.stdout.startswith("using ")
