"""A small corpus, questions about it, and a tiny encoder."""

import json
import re


def api(category, tool, name, description, *parameters):
    required = [{"name": parameter, "type": "STRING", "description": "", "default": ""} for parameter in parameters]
    return {
        "category_name": category,
        "tool_name": tool,
        "api_name": name,
        "api_description": description,
        "required_parameters": required,
        "optional_parameters": [],
    }


APIS = [
    api("Weather", "Sky Watch", "getForecast", "The weather forecast for a city: rain, wind and temperature.", "city"),
    api("Weather", "Sky Watch", "Air quality", "Pollution and pollen levels.", "city"),
    api("Travel", "Harbour", "Tide times", "The times of high and low tide at a port.", "port"),
    api("Travel", "Harbour", "Ferry timetable", "Departures of ferries between two ports.", "origin", "goal"),
    api("Travel", "Beds", "Search hotels", "Hotels with free rooms in a city.", "city"),
    api("Finance", "Coins", "/v1/exchange_rate", "Convert an amount between two currencies.", "pair"),
    api("Finance", "Ticker", "Stock quote", "The latest price of a share.", "symbol"),
    api("Food", "Cookbook", "Find recipes", 'Recipes that use an ingredient, such as 6" tortillas.', "ingredient"),
    api("Text", "Babel", "Translate", "Translate a text into another language.\nTromsø\tstays.", "text"),
]
QUESTIONS = [
    ("Will there be rain in Bergen tomorrow?", [0]),
    ("When is high tide in Brest? Also, find me a hotel there.", [2, 4]),
    ("How many yen do I get for 20 euros?", [5]),
    ("What can I cook with leeks?", [7]),
    ("Show the ferries from Oban to Mull, and check the pollen levels.", [3, 1]),
    ("What does a share of Siemens cost?", [6]),
]


def queries():
    return [
        {
            "query_id": number,
            "query": question,
            "api_list": APIS,
            "relevant APIs": [[APIS[place]["tool_name"], APIS[place]["api_name"]] for place in places],
        }
        for number, (question, places) in enumerate(QUESTIONS, 1)
    ]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def save_tiny_encoder(folder):
    """A random BERT without sentence-transformers' files, as `bert-base-uncased` comes."""
    import torch
    import transformers

    words = sorted(set(re.findall(r"\w+", json.dumps(queries()).lower())))
    vocabulary = {word: place for place, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return str(folder)
