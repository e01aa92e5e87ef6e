"""A folder at a URI behaves as one at a path, and each has one writer at a time."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from engine.core import job_folder as claims
from engine.core.folder import Folder, StorageError
from tests.support import scripted
from tests.support.authors import tool_directory
from tests.support.processes import wait_until
from tests.support.store import BUCKET


@pytest.fixture(params=["path", "file", "s3"])
def location(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3")
        return f"{BUCKET}/runs/a%20b"
    return str(tmp_path / "a b") if request.param == "path" else (tmp_path / "a b").as_uri()


def infer(folder, queries=("One.",), **settings):
    settings |= {"backbone_model": scripted.Obedient, "tools": [scripted.tide], "local": True}
    return engine.infer(list(queries), output_answer_file=folder, **settings)


def test_every_kind_of_place_behaves_alike(location):
    folder, name = Folder(location), "7 #%é_CoT@1.json"
    assert (folder.entries(), folder.read(name), folder.name.endswith("/a b")) == ([], None, True)
    folder.delete_folder("absent")
    folder.delete("absent")
    assert [folder.write_new(name, data) for data in (b"1", b"22")] == [True, False]
    folder.write("below/file", b"333")
    assert (folder.sizes(), folder.sizes("below"), folder.read(name)) == ({name: 1}, {"file": 3}, b"1")
    with folder.writing("staged") as staged:
        Path(staged, "deep").mkdir()
        Path(staged, "deep/file").write_bytes(b"4")
    with folder.reading("staged") as copy:
        assert Path(copy, "deep/file").read_bytes() == b"4"
    folder.delete_folder("staged")
    assert sorted(name for name, _ in folder.walk()) == [name, "below/file"]


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("file:///tmp/exp#1", "write a # in a URI as %23"),
        ("s3://bucket/exp#2", "write a # in a URI as %23"),
        ("s3://bucket/runs//first", "an empty part"),
        ("s3://bucket/runs?regoin=x", "no option regoin"),
        ("s3://id:hush/hush@bucket/runs", "write / as %2F"),
        ("s3://absent/runs", "NoSuchBucket"),
        ("ftp://bucket/runs", "use a path"),
    ],
)
def test_a_bad_uri_gets_one_line_with_the_cause(cli, s3, uri, cause):
    flags = "--backbone_model", f"{scripted.__file__}:Obedient", "--tools", scripted.__file__, "--local"
    code, _, err = cli("infer", "--question", "When?", *flags, "--output_answer_file", uri)
    assert (code, err.count("\n")) == (2, 1) and cause in err and "hush" not in err, err


def test_keys_that_reach_only_the_runs_own_prefix_are_enough(s3):
    s3.fault = lambda method, key, query: None if key.startswith("team/run/") else 403
    assert infer(f"{BUCKET}/team/run").ok and infer(f"{BUCKET}/team/run").summary["resumed"] == 1


def test_a_profiles_keys_are_used_where_the_environment_has_none(s3, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[default]\naws_access_key_id = id\naws_secret_access_key = secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Folder(f"{BUCKET}/run").write("file", b"1")
    assert s3.objects == {"run/file": b"1"} and "Credential=id/" in s3.signature


def test_a_pickled_folder_outlasts_five_503s(s3):
    statuses = [503] * 5
    s3.fault = lambda *request: statuses.pop() if statuses else None
    pickle.loads(pickle.dumps(Folder(f"{BUCKET}/run"))).write("file", b"1")
    assert s3.objects == {"run/file": b"1"}


def test_a_file_takes_one_request_so_a_reader_never_mixes_two_versions(s3):
    folder, data = Folder(f"{BUCKET}/run"), os.urandom(4 << 20)
    folder.write("file", data)
    assert folder.read("file") == data and s3.requests == [("PUT", "run/file"), ("GET", "run/file")]


def test_a_recorded_query_takes_one_request_for_each_file(s3, tmp_path):
    infer(tmp_path, ['{"name": "tide", "port": "Oban"}'], record=f"{BUCKET}/recording")
    replies = [request for request in s3.requests if not request[1].endswith("recording.json")]
    assert sorted(replies) == [("PUT", key) for key in sorted(s3.objects) if not key.endswith("recording.json")] != []


def test_a_refused_upload_is_an_error_and_leaves_no_parts(s3):
    s3.fault = lambda method, key, query: 403 if query.get("partNumber") == "2" else None
    with pytest.raises(StorageError, match="403"), Folder(f"{BUCKET}/model").writing() as staged:
        Path(staged, "weights").write_bytes(bytes(40 << 20))
    assert (s3.objects, s3.uploads) == ({}, {})


def test_a_write_is_synced_before_it_replaces_the_old_file(tmp_path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("replace") or replace(*paths))
    Folder(str(tmp_path)).write("file", b"1")
    assert events == ["sync", "replace", "sync"]


def test_every_flag_that_takes_a_place_takes_a_uri_or_refuses_it(cli, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    infer(f"{BUCKET}/run")
    flags = "--answer_dir", f"{BUCKET}/run", "--method", "CoT@1", "--output", f"{BUCKET}/converted.json"
    assert cli("evaluate", "convert", *flags)[0] == 0 and json.loads(s3.objects["converted.json"]).keys() == {"0"}
    s3.objects["queries.json"] = b'{"query": "When?"}'
    code, out, _ = cli(
        "format", "render", "hermes", "--input_query_file", f"{BUCKET}/queries.json", "--tools", scripted.__file__
    )
    assert code == 0 and "When?" in out
    for words in (
        ["train", "--data_path"],
        ["infer", "--tool_root_dir"],
        ["preprocess", "--task", "maths", "--output_file"],
    ):
        code, _, err = cli(*words, f"{BUCKET}/place")
        assert code == 2 and "not a URI" in err
    assert os.listdir() == []


HOLD = "import sys; from engine.core import job_folder as claims, folder; claims.RENEW_SECONDS = 0.1\nwith claims.claimed(folder.Folder(sys.argv[1])): print(flush=True); input()"  # noqa: E501


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 5)


def test_a_second_writer_is_refused_until_the_first_dies(location, quick):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, location], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        with pytest.raises(engine.InputError, match=f"process {first.pid} on .* is writing here"):
            infer(location)
        first.kill()
    assert infer(location).ok and Folder(location).read(".writer") is None


def test_the_claim_of_a_silent_writer_on_another_machine_expires(s3, monkeypatch):
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0.5)
    s3.objects["run/.writer"] = json.dumps(
        {"host": "far", "pid": 1, "since": "then", "space": "x", "token": "t"}
    ).encode()
    assert infer(f"{BUCKET}/run").ok and "run/.writer" not in s3.objects


def test_a_writer_that_was_taken_over_stops_and_leaves_the_new_claim(s3, quick):
    with claims.claimed(Folder(f"{BUCKET}/run")) as check:
        s3.objects["run/.writer"] = b'{"token": "theirs"}'
        with pytest.raises(StorageError, match="taken this folder over"):
            wait_until(check, 20)
    assert s3.objects["run/.writer"] == b'{"token": "theirs"}'


def test_every_job_claims_its_folder(cli, tmp_path):
    infer(tmp_path / "run")
    model = "--backbone_model", f"{scripted.__file__}:Obedient"
    tools = tool_directory(tmp_path / "tools", 1, 1, 2)
    commands = [
        ["evaluate", tmp_path / "run", "--evaluator", "builtins:str", "--local", "--output"],
        ["evaluate", "calls", *model, "--output"],
        ["generate", *model, "--tool_root_dir", tools, "--groups", "G1", "--hold_out", 0, "--local", "--output_dir"],
    ]
    with claims.claimed(Folder(str(tmp_path / "out"))):
        for words in commands:
            code, _, err = cli(*words, tmp_path / "out")
            assert code == 2 and "is writing here" in err, err
