"""Answer files to evaluate, and scripted judges. Ray's workers load this file by its path."""

import json
import os
import re
from pathlib import Path

from tests.support.servers import chat_reply, tool_call

TOOLS = [{"name": name, "description": "", "parameters": {"type": "object"}} for name in ("tide", "Finish")]


def converted(text, query="When is high tide?", calls=("tide",)):
    """A converted answer that ends by giving `text`; with None it gives no answer."""
    finish = "" if text is None else json.dumps({"return_type": "give_answer", "final_answer": text})
    steps = [{"name": name, "arguments": "{}", "response": "at noon"} for name in calls]
    steps += [{"name": "Finish", "arguments": finish, "response": ""}] if finish else []
    details = []
    for step in reversed(steps):
        details = [{"role": "tool", "message": step, "next": details}]
    answer = {"method": "CoT@1", "total_steps": len(steps), "final_answer": finish, "answer_details": details}
    return {"query": query, "available_tools": TOOLS, "answer": answer}


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def save_run(folder, texts, subset="G1_tool"):
    """A model's folder of converted answers. Query n has the nth text."""
    save(folder / f"{subset}.json", {n: converted(text, f"Query {n}") for n, text in enumerate(texts, 1)})
    return folder


def verdict(body, choice):
    function = body["tools"][0]["function"]
    field = function["parameters"]["required"][-1]
    return chat_reply(tool_calls=[tool_call(function["name"], json.dumps({"reason": "Because.", field: choice}))])


def asked(body):
    return body["tools"][0]["function"]["name"]


def final_answers(body):
    return re.findall(r'final_answer"?: "([^"]*)"', body["messages"][-1]["content"])


def echo(body):
    """An endpoint whose verdict is the answer's first word. Of two answers it prefers the longer, else the first."""
    answers = final_answers(body)
    if asked(body) == "select_better_answer":
        return verdict(body, int(len(answers[1]) > len(answers[0])))
    if asked(body) == "check_task_solvable":
        return verdict(body, "Unsolvable" if "Query 2" in body["messages"][-1]["content"] else "Solvable")
    return verdict(body, answers[0].partition(" ")[0])


def first_word(question):
    if question.kind == "pair":
        return 0
    return question.shown["final_answer"].partition(" ")[0], f"process {os.getpid()}"


def dies_once(question):
    """The answer's second word is a marker file, if there is one."""
    status, _, marker = question.shown["final_answer"].partition(" ")
    if marker.startswith("/") and not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return status, f"process {os.getpid()}"
