import numpy as np
import pytest
import torch

from engine.retrieval.encoder import Encoder
from engine.retrieval.settings import IndexSettings, plan_retriever
from engine.retrieval.training import ContrastiveLoss


@pytest.mark.parametrize(
    ("prompts", "default", "before"),
    [
        ({"query": "find ", "document": "text "}, None, ("find ", "text ")),
        ({"query": "find ", "passage": "text "}, None, ("find ", "text ")),
        ({"query": "find "}, "query", ("find ", "")),
        ({"any": "city "}, "any", ("city ", "city ")),
    ],
)
def test_a_models_own_prompts_are_used_in_search_and_training_and_identify_it(tiny, tmp_path, prompts, default, before):
    bare, identities = Encoder(tiny, trainable=True), set()
    for own, name in ((prompts, default), ({}, None)):
        bare.model.prompts, bare.model.default_prompt_name = own, name
        bare.model.save(folder := str(tmp_path / str(len(own))), create_model_card=False)
        identities.add(plan_retriever(IndexSettings(retrieval_model_path=folder)).identity)
    assert len(identities) == 2
    encoder = Encoder(str(tmp_path / str(len(prompts))), trainable=True)
    loss = ContrastiveLoss(encoder.model.eval())
    expected = bare.documents([f"{prompt}tide" for prompt in before])
    assert np.allclose(np.concatenate([encoder.questions(["tide"]), encoder.documents(["tide"])]), expected, atol=1e-5)
    trained = torch.cat([loss._embed(["tide"], task) for task in ("query", "document")])
    assert np.allclose(trained.detach(), expected, atol=1e-5)


def test_texts_of_any_length_keep_their_order(tiny):
    encoder, texts = Encoder(tiny), ["tide " * 90, "rain", "port " * 30, "wind", "city " * 200]
    assert np.allclose(encoder.documents(texts), np.concatenate([encoder.documents([t]) for t in texts]), atol=1e-5)


def test_long_texts_go_in_smaller_batches(tiny):
    encoder, batches = Encoder(tiny), []
    encoder.model[0].auto_model.embeddings.register_forward_hook(lambda _, __, output: batches.append(len(output)))
    encoder.documents(["tide"] * 32 + ["port " * 2000] * 8 + ["rain " * 200_000] * 2)
    assert batches == [32, 4, 4, 1, 1]


def test_a_checkpoint_in_16_bits_runs_in_32_on_a_cpu(tiny, tmp_path):
    Encoder(tiny, trainable=True).model.bfloat16().save(str(tmp_path), create_model_card=False)
    assert Encoder(str(tmp_path), "cpu").model.dtype == torch.float32
