import json
import subprocess
import sys

import pytest

from tests.support import scripted

OBEDIENT = "--backbone_model", f"{scripted.__file__}:Obedient", "--tools", scripted.__file__, "--local"
API = {"category_name": "Sea", "tool_name": "Harbor", "api_name": "Swell"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.json").write_text('[{"query": "hello"}]')
    return tmp_path


def test_json_summary_and_exit_codes(folder, cli):
    (folder / "s.yaml").write_text("input_query_file: q.json\nmethod: DFS_woFilter_w2\n")
    code, out, err = cli("infer", "--config", "s.yaml", "--output-answer-file", "a", "--json", *OBEDIENT)
    assert (code, json.loads(out)["answered"]) == (0, 1) and "1 answered" in err
    assert (folder / "a/0_DFS_woFilter_w2.json").is_file()

    (folder / "q.json").write_text('{"query": "hello"}\n{"query": "fail"}\n')
    code, out, err = cli("infer", "--config", "s.yaml", "--output_answer_file", "b", *OBEDIENT)
    assert (code, out) == (1, "") and "1 failed: RuntimeError: the script says so" in err


def test_every_qa_pipeline_flag_is_accepted(folder, cli):
    flags = (
        "--tool_root_dir . --openai_key k --model_path m --lora --lora_path l --max_observation_length 1024 "
        "--max_source_sequence_length 4096 --max_sequence_length 8192 --observ_compress_method truncate --method CoT@1 "
        "--input_query_file q.json --output_answer_file out --toolbench_key k --rapidapi_key k --use_rapidapi_key "
        "--api_customization --chatgpt_model m --base_url http://127.0.0.1:1 --single_chain_max_step 50 "
        "--max_query_count 200 --num_thread 1 --disable_tqdm --overwrite"
    )
    assert cli("infer", *flags.split(), *OBEDIENT)[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input_query_file none.json", "none.json: No such file"),
        ("--input_query_file .", ".: Is a directory"),
        ("--input_query_file unknown.json", "unknown.json: query 1: the API 'Swell' of 'Harbor' has no inline docs"),
        ("--input_query_file service.json", "service.json: query 0: nothing can run swell_for_harbor; set SERVICE_URL"),
        ("--input_query_file escape.json", "escape.json: entry 1: query_id: '../x' cannot be part of a file name"),
        ("--config typo.yaml", "typo.yaml: metod is not a setting; did you mean method?"),
        ("--method BFS", "method: 'BFS' is not CoT@<n>"),
        ("--max_query_count many", "max_query_count: Input should be a valid integer"),
        ("--openai_kye sk-secret-123", "unknown flag --openai_kye"),
        ("--tool_root_dir none", "none: no such tool directory"),
        ("--tools none.py", "none.py: No such file"),
        ("--service_url ftp://sk-secret-123@x", "SERVICE_URL must be an http"),
        ("--backbone_model gpt", "expected toolllama"),
        ("--backbone_model toolllama", "--model is needed"),
        ("--backbone_model toolllama --model_path ./none", "./none: no such model folder"),
        ("--backbone_model toolllama --model_path .", "the folder has no config.json"),
        ("--backbone_model toolllama --model_path m --lora", "--lora needs --lora_path"),
        ("--backbone_model toolllama --model_path ToolBench/ToolLLaMA-2-7b-v2", "toolgrove format import"),
        ("--backbone_model chatgpt_function --openai_key sk-secret-123", "--base_url is needed"),
        ("--output_answer_file /x/runtime_resources/working_dir_files/p/out", "Ray's temporary copy"),
        ("--output_answer_file q.json", "q.json"),
    ],
)
def test_bad_input_gets_one_line(folder, cli, flags, message):
    (folder / "unknown.json").write_text(json.dumps([{"query": "a"}, {"query": "b", "api_list": [API]}]))
    (folder / "service.json").write_text(json.dumps([{"query": "b", "api_list": [API | {"required_parameters": []}]}]))
    (folder / "escape.json").write_text('[{"query": "a", "query_id": "../x"}]')
    (folder / "typo.yaml").write_text("metod: CoT@1")
    code, out, err = cli(
        "infer", "--input_query_file", "q.json", "--output_answer_file", "out", *OBEDIENT, *flags.split()
    )
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err and "sk-secret" not in err
    assert not (folder / "out").exists()


def test_help_and_import_load_neither_ray_nor_torch():
    script = (
        "import sys, contextlib, engine\nfrom engine.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['infer', '--help'])\n"
        "sys.exit(str({'ray', 'torch', 'transformers', 'openai'} & set(sys.modules) or '') or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--queries" in result.stdout
