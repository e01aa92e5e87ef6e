"""The agent that a user would write with transformers alone: template, `generate`, run the calls, repeat."""

import asyncio
import json
import re

import torch
import transformers

MAX_TURNS, MAX_TOKENS = 12, 512


class Loop:
    """`agent` is a factory for `score_agent`. Cases that are in flight together share a call of `generate`."""

    def __init__(self, model_path: str) -> None:
        self.model_calls = 0
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model_path, padding_side="left")
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
        self._waiting: list[tuple[str, asyncio.Future]] = []

    def generate(self, prompts: list[str]) -> list[str]:
        batch = self._tokenizer(prompts, return_tensors="pt", padding=True, add_special_tokens=False)
        output = self._model.generate(**batch, max_new_tokens=MAX_TOKENS, do_sample=False)
        texts = self._tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :])
        return [text.partition(self._tokenizer.eos_token)[0] for text in texts]

    def prompt(self, messages: list[dict], tools: list[dict]) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    async def _reply(self, prompt: str) -> str:
        self.model_calls += 1
        self._waiting.append((prompt, reply := asyncio.get_running_loop().create_future()))
        await asyncio.sleep(0.2)
        if batch := self._waiting:
            self._waiting = []
            for (_, future), text in zip(batch, self.generate([prompt for prompt, _ in batch]), strict=True):
                future.set_result(text)
        return await reply

    def agent(self, tool):
        actions = {action.name: action for action in (*tool.actions(), *tool.observations())}
        tools = [{"type": "function", "function": schema} for schema in tool.json_schema()]

        async def answer(question: str) -> str:
            messages = [{"role": "user", "content": question}]
            for _ in range(MAX_TURNS):
                text = await self._reply(self.prompt(messages, tools))
                if not (calls := calls_in(text)):
                    return text
                turn = {"role": "assistant", "content": prose_in(text), "tool_calls": [{"function": c} for c in calls]}
                messages.append(turn)
                for call in calls:
                    try:
                        result = str(actions[call["name"]](**call["arguments"]))
                    except Exception as error:
                        result = f"Error: {error}"
                    messages.append({"role": "tool", "content": result})
            raise RuntimeError(f"no answer in {MAX_TURNS} turns")

        return answer


def calls_in(text: str) -> list[dict]:
    """None at all if one cannot be read."""
    try:
        found = map(json.loads, re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL))
        return [{"name": call["name"], "arguments": dict(call["arguments"])} for call in found]
    except (ValueError, KeyError, TypeError):
        return []


def prose_in(text: str) -> str:
    return text.partition("<tool_call>")[0].strip()
