"""The work of real searches: the prompt and the reply of every model call in ToolBench's sample trees."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from engine.core.model import Request
from engine.formats.base import FormatOptions
from engine.formats.pack import Pack, load_pack
from engine.formats.toolllama import ToolLlama
from engine.models.text import Prompter
from engine.models.tokenizer import Tokenizer
from engine.toolbench.wording import import_wording
from tests.support.recorded import rebuild

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Step:
    """`reply` ends with the end token."""

    request: Request
    prompt: list[int]
    reply: list[int]


@dataclass(frozen=True)
class Workload:
    model: str
    pack: Pack
    searches: list[list[Step]]

    def steps(self) -> list[Step]:
        return [step for search in self.searches for step in search]

    def distinct_prompt_tokens(self) -> int:
        """What an unbounded prefix tree would prefill. It also holds the replies, which are decoded."""
        root: dict = {}
        count = 0
        for step in self.steps():
            node = root
            for index, token in enumerate(step.prompt + step.reply[:-1]):
                count += token not in node and index < len(step.prompt)
                node = node.setdefault(token, {})
        return count


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("TOOLGROVE_TEST_DATA")
    about = "the sample data's folder (default: $TOOLGROVE_TEST_DATA)"
    parser.add_argument("--data", type=Path, default=default, required=not default, help=about)


def load_workload(data: Path, model: str, trees: int) -> Workload:
    """The `trees` trees with the fewest nodes, in ToolLLaMA's format and ToolBench's wording."""
    wording = import_wording(str(data / "data/toolbench/train/toolllama_G2_dfs.json"))
    pack = load_pack().model_copy(update=wording)
    tokenizer, format = Tokenizer(model), ToolLlama(pack, FormatOptions())
    prompter = Prompter(format, tokenizer.special_tokens)
    rebuilt = [rebuild(path, pack) for path in sorted((data / "data/toolbench/answer").glob("*/*.json"))]
    searches = []
    for number, tree in enumerate(sorted(rebuilt, key=lambda tree: tree.recorded["tree"]["size"])[:trees]):
        searches.append([])
        for request, completion in tree.exchanges:
            request = replace(request, session=str(number), temperature=0, max_tokens=1024)
            reply = tokenizer.hf.encode(
                format.supervise(completion.message, request.messages[-1]), add_special_tokens=False
            )
            searches[-1].append(
                Step(request, tokenizer.encode(prompter.prompt(request)), [*reply, tokenizer.hf.eos_token_id])
            )
    return Workload(model, pack, searches)
