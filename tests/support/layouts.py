"""One conversation, as a chat template takes it and in each layout of a data set."""

import json

import pyarrow as pa
import pyarrow.parquet


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*made, first=1, text=""):
    entries = [{"id": f"call{n:05}", "type": "function", "function": each} for n, each in enumerate(made, first)]
    return says("assistant", text, tool_calls=entries)


def result(number, call, content):
    return says("tool", content, name=call["name"], tool_call_id=f"call{number:05}")


TOOLS = [
    tool("tide", "The time of high tide.", port={"type": "string", "description": "A port."}),
    tool("depth", "The depth.", berths={"type": "array", "items": {"type": "integer"}, "description": "Berths."}),
]
TIDE, DEPTH = {"name": "tide", "arguments": {"port": "Tromsø"}}, {"name": "depth", "arguments": {"berths": [1, 2]}}
SYSTEM, ASK, TOLD = says("system", "Be a pilot, for $5."), says("user", "High tide?"), says("assistant", "At 06:10.")
MESSAGES = [
    *(SYSTEM, ASK, calls(TIDE), result(1, TIDE, '{"high": "06:10"}'), TOLD),
    *(says("user", "And the depth?"), calls(DEPTH, first=2), result(2, DEPTH, "7 m"), says("assistant", "It is 7 m.")),
]
PARALLEL = [ASK, calls(TIDE, DEPTH), result(1, TIDE, "06:10"), result(2, DEPTH, "7 m"), TOLD]


def functions(message):
    return [entry["function"] for entry in message.get("tool_calls", ())]


def openai(messages):
    def turn(message):
        entries = [
            {"id": f"call_{n}", "type": "function", "function": each | {"arguments": json.dumps(each["arguments"])}}
            for n, each in enumerate(functions(message), int(message.get("tool_calls", [{"id": "call0"}])[0]["id"][4:]))
        ]
        if message["role"] == "tool":
            return says("tool", message["content"], tool_call_id=f"call_{int(message['tool_call_id'][4:])}")
        return says("assistant", None, tool_calls=entries) if entries else message

    return {"messages": list(map(turn, messages)), "tools": TOOLS, "parallel_tool_calls": True}


def legacy(messages):
    def turn(message):
        if made := functions(message):
            return says("assistant", None, function_call=made[0] | {"arguments": json.dumps(made[0]["arguments"])})
        if message["role"] == "tool":
            return says("function", message["content"], name=message["name"])
        return says(message["role"].replace("system", "developer"), [{"type": "text", "text": message["content"]}])

    return {"messages": list(map(turn, messages)), "functions": [each["function"] for each in TOOLS]}


def sharegpt(messages):
    def turn(message):
        if made := functions(message):
            return {"from": "function_call", "value": json.dumps(made if made[1:] else made[0])}
        role = {"user": "human", "assistant": "gpt", "tool": "observation"}[message["role"]]
        return {"from": role, "value": message["content"]}

    system = "".join(message["content"] for message in messages if message["role"] == "system")
    turns = [turn(message) for message in messages if message["role"] != "system"]
    return {"conversations": turns, "system": system, "tools": json.dumps([each["function"] for each in TOOLS])}


def hermes(messages):
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    system += f" You are a function calling AI model. Your tools are within <tools> </tools> tags:\n<tools>\n{TOOLS}"
    system += (
        "\n</tools>\nWrite each call like this:\n<tool_call>\n{'arguments': <args>, 'name': <name>}\n</tool_call>\n"
    )
    turns = [{"from": "system", "value": system}]
    for message in messages:
        text = "".join(f"<tool_call>\n{each}\n</tool_call>\n" for each in functions(message)) or message["content"]
        if message["role"] == "tool":
            text = f"<tool_response>\n{json.dumps({'name': message['name'], 'content': text})}\n</tool_response>\n"
            text = turns.pop()["value"] + text if turns[-1]["from"] == "tool" else text
        if message["role"] != "system":
            turns.append(
                {"from": {"user": "human", "assistant": "gpt", "tool": "tool"}[message["role"]], "value": text}
            )
    return {"id": "a1", "conversations": turns}


def toolace(messages):
    tools = json.dumps([each["function"] | {"required": None} for each in TOOLS]).replace('"object"', '"dict"')
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    system += f"\nHere is a list of functions in JSON format that you can invoke:\n{tools}. \n"
    system += "Should you decide to return the function call(s). \nPut it in the format of "
    system += "[func1(params_name=params_value...), func2(params)]\n\nNO other text MUST be included. \n"
    turns = []
    for message in (message for message in messages if message["role"] != "system"):
        made = [f"{f['name']}({k}={json.dumps(v)})" for f in functions(message) for k, v in f["arguments"].items()]
        text = f"[{', '.join(made)}]" if made else message["content"]
        if message["role"] == "tool":
            earlier = json.loads(turns.pop()["value"]) if turns[-1]["from"] == "tool" else []
            text = json.dumps([*earlier, {"name": message["name"], "results": text}])
        turns.append({"from": message["role"], "value": text})
    return {"system": system, "conversations": turns}


def glaive(messages):
    def turn(message):
        text = message["content"]
        for each in functions(message):
            text = f"""<functioncall> {{"name": "{each["name"]}", "arguments": '{json.dumps(each["arguments"])}'}}"""
        forms = {"user": "USER: {}", "assistant": "ASSISTANT: {} <|endoftext|>", "tool": "FUNCTION RESPONSE: {}"}
        return forms[message["role"]].format(text) + "\n\n\n"

    system = f"SYSTEM: {messages[0]['content'][:-1]} with access to the following functions. Use them if required -\n"
    system += "".join(json.dumps(each["function"], indent=4) + "\n\n" for each in TOOLS)
    return {"system": system, "chat": "".join(map(turn, messages[1:]))}


def xlam(messages):
    tools = [
        each["function"] | {"parameters": {name: {"type": kind, "description": text}}}
        for each, name, kind, text in zip(
            TOOLS, ("port", "berths"), ("str", "List[int]"), ("A port.", "Berths."), strict=True
        )
    ]
    answers = json.dumps(functions(messages[1]))
    return {"id": 0, "query": messages[0]["content"], "answers": answers, "tools": json.dumps(tools)}


def save(path, *records):
    """In the container that the file's name says."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(records)), path)
    else:
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return str(path)
