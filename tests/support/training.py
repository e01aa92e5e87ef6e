"""Small training files, a tiny model with a tiny vocabulary, and training as one plain process would do it."""

import json
import random

import peft
import tokenizers
import torch
import transformers

from engine.core.tools import derive_seed
from engine.data.rows import Header
from engine.formats.pack import load_pack
from engine.training.loop import plan_steps
from engine.training.plan import make_plan
from engine.training.samples import read_blocks
from engine.training.settings import TrainSettings
from engine.training.zero import warmup_steps
from tests.support.tiny import ARCHITECTURES

WORDS = ["tide", "port", "depth", "Brest", "Oban", "wind", "north", "gale", "calm", "buoy"]
PACK = load_pack().model_copy(update={"system": "Mind the tide: Tromsø."})


def save_model(folder, architecture="llama", **changes):
    """Its tokenizer is like Llama's: a beginning token, a space put before the text, and the end token as padding."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    special = ["<unk>", "<s>", "</s>"]
    core.train_from_iterator(WORDS, tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    torch.manual_seed(0)
    common = {"vocab_size": 160, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(architecture, **common | ARCHITECTURES[architecture] | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_file(path, entries, kind="rows", format="toolllama", **header):
    lines = [json.dumps({"id": number, **entry}) for number, entry in enumerate(entries)]
    path.write_text("\n".join([Header(kind=kind, format=format, pack=PACK, **header).line(), *lines]))
    return str(path)


def write_paths(path, trees=11, kind="rows"):
    """Paths of one to three steps, whose replies have one to twelve words."""
    dice, entries = random.Random(0), []

    def words(most):
        return " ".join(dice.choices(WORDS, k=dice.randint(1, most)))

    for tree in range(trees):
        prompt = f"System: tide port\nUser: {words(6)}\nAssistant: \n"
        for _ in range(dice.randint(1, 3)):
            reply = words(12)
            replies = {"reply": reply} if kind == "rows" else {"chosen": reply, "rejected": "gale " + words(4)}
            entries.append({"tree": tree, "prompt": prompt, **replies})
            prompt += f"{reply}\nFunction: {words(3)}\nAssistant: \n"
    return write_file(path, entries, kind)


def planned(**settings):
    plan = make_plan(TrainSettings.load(settings))
    tables = ([plan.tokenising.table(block) for block in read_blocks(path, plan.kind)] for path in plan.files)
    return plan, plan.corpus(*tables)


def log_probability(model, example):
    tokens = torch.tensor(example.tokens, dtype=torch.long)[None]
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < example.start, -100)
    return -model(input_ids=tokens, labels=labels).loss * len(example.labels)


def plain_training(plan, corpus, workers=1):
    """The same steps without DeepSpeed, merging or workers. Returns the model, and each step's loss and norm."""
    settings = plan.settings
    model, start = (transformers.AutoModelForCausalLM.from_pretrained(plan.checkpoint.path) for _ in range(2))
    if settings.lora:
        torch.manual_seed(derive_seed("adapter", settings.seed))
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    steps = plan_steps(corpus, settings, workers)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=0)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup_steps(settings, len(steps)), len(steps))
    losses, norms = [], []
    for step in steps:
        examples = corpus.samples.examples(step.samples)
        scores = torch.stack([log_probability(model, example) for example in examples])
        if plan.kind == "pairs":
            gains = scores - torch.stack([log_probability(start, example) for example in examples]).detach()
            loss = -torch.nn.functional.logsigmoid(settings.dpo_beta * (gains[::2] - gains[1::2])).mean()
        else:
            loss = -scores.sum() / sum(len(example.labels) for example in examples)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm).item())
        losses.append(loss.item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval(), losses, norms


def series(history, name="loss"):
    return [point[name] for point in history if name in point]
