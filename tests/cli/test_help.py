"""The command line explains itself."""

import argparse
import shlex
import time

import pytest

from engine.cli.help import SHORT
from engine.cli.main import COMMANDS, main
from engine.core import terminal
from engine.core.errors import InputError
from engine.inference.plan import Settings
from engine.models.plan import CHAT
from engine.reinforcement.settings import RlSettings
from engine.training.settings import TrainSettings


def flags_in(capsys, *words):
    with pytest.raises(SystemExit):
        main(words)
    return {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")}


@pytest.mark.parametrize("command", SHORT)
def test_a_short_help_has_its_flags_and_an_example_that_parses(command, capsys):
    example, names = SHORT[command]
    short, whole = (flags_in(capsys, *command.split(), flag) for flag in ("--help", "--help_all"))
    assert short == {f"--{name}" for name in (*names.split(), "help_all")} and short < whole
    steps = (parser := argparse.ArgumentParser()).add_subparsers()
    for each in COMMANDS:
        each.register(steps)
    assert not parser.parse_known_args(shlex.split(f"{command} {example}"))[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --modle m", "unknown flag --modle; did you mean --model? (see `toolgrove train --help`)"),
        ("tools list --secret=x", "unknown flag --secret (see `toolgrove tools list --help`)"),
        ("train --lora_=secret", "(see `toolgrove train --help`)"),
        ("evaluate run --rounds 2", "(see `toolgrove evaluate --help`)"),
        ("infer", "--output is needed: the folder for the run (see `toolgrove infer --help`)"),
        (
            "infer --concurrency 0",
            "concurrency or num_thread: Input should be greater than or equal to 1 (see `toolgrove infer --help`)",
        ),
        ("tools list", "--tool_root_dir or --task (see `toolgrove tools list --help`)"),
    ],
)
def test_a_mistake_points_to_the_help_of_its_command(cli, words, message):
    code, _, err = cli(*words.split())
    assert code == 2 and err.endswith(f"{message}\n") and "=" not in err


@pytest.mark.parametrize(
    "command",
    "infer|rl|serve|generate|preprocess|format render|evaluate calls|tools list|retriever search".split("|"),  # noqa: SIM905
)
def test_every_command_that_takes_tools_takes_every_source(command, capsys):
    assert {"--tools", "--openapi", "--mcp", "--sources"} <= flags_in(capsys, *command.split(), "--help_all")


def test_a_plain_name_is_the_same_setting_in_flags_files_and_keywords(tmp_path):
    (config := tmp_path / "settings.yaml").write_text("queries: q.json\nmax-depth: 3\noutput: first")
    loaded = Settings.load({"output_answer_file": "second"}, config)
    assert (loaded.input_query_file, loaded.single_chain_max_step, loaded.output_answer_file) == ("q.json", 3, "second")
    for kind in (TrainSettings, RlSettings):
        assert kind.load({"output": "o", "overwrite": True}).given() == {
            "output_dir": "o",
            "overwrite_output_dir": True,
        }
    config.write_text("model: local")
    assert Settings.load({"remote_model": "r"}, config).given() == {"chatgpt_model": "r", "backbone_model": CHAT}
    with pytest.raises(InputError, match="either --model or --remote_model"):
        Settings.load({"remote_model": "r", "model": "local"})
    config.write_text("model: one\nmodel_path: other")
    with pytest.raises(InputError, match="model_path is set twice"):
        Settings.load({}, config)


def test_a_log_shows_progress_before_anything_has_ended(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(terminal, "_MOST_SECONDS_SILENT", 0.03)
    with terminal.progress(2, hidden=False) as report:
        for expected in ("0/2 queries, after", "1/2 queries, 1 failed, after"):
            seen, deadline = "", time.monotonic() + 30
            while expected not in (seen := seen + capsys.readouterr().err):
                assert time.monotonic() < deadline, seen
                time.sleep(0.01)
            report(True)
