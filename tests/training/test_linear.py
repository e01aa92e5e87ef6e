import copy

import pytest
import torch
import transformers

from engine.training.linear import speed_up_training


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("frozen", [False, True])
def test_faster_linear_layers_give_the_same_logits_and_gradients(monkeypatch, frozen):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 320, "num_attention_heads": 4}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, mlp_bias=True))
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(not frozen or "embed" in name)
        parameter.data += 0.1 * name.endswith("bias")
    speed_up_training(fast := copy.deepcopy(plain))
    tokens = torch.randint(300, (2, 9))
    with torch.profiler.profile() as profile:
        results = [model(tokens, labels=tokens) for model in (plain, fast)]
        for result in results:
            result.loss.backward()

    products = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
    assert products == 8 * (2 if frozen else 3) and list(fast.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(results[1].logits, results[0].logits)
    torch.testing.assert_close([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()])
