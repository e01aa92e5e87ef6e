import json

from engine.cluster import doctor as machine


def findings(printed):
    (node,) = json.loads(printed).values()
    return {finding["subject"]: finding for finding in node}


def test_a_working_machine_has_no_fault_and_no_key_is_shown(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_KEY", "sk-not-to-be-shown")
    code, out, _ = cli("doctor", "--json", "--storage", tmp_path / "runs")
    found = findings(out)
    assert (code, found["storage"]["state"], found["environment"]["text"]) == (0, "ok", "set: OPENAI_KEY")
    assert "sk-not" not in out + cli("doctor")[1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_faults_are_named_and_fail_the_command(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(machine, "_installed", lambda package: None if package == "deepspeed" else "1.0")
    code, out, _ = cli("doctor", "--json", "--storage", tmp_path / "file/runs")
    states = {subject: finding["state"] for subject, finding in findings(out).items()}
    assert (code, states["storage"], states["retrieval"], states["training"]) == (1, "fault", "fault", "limit")


def test_a_folder_without_the_drivers_mark_is_not_shared(tmp_path):
    assert "not the driver's" in machine.check_storage(str(tmp_path), ["mark"]).text
