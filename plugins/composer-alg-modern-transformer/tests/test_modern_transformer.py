import copy

import pytest
import torch
import transformers
from torch.nn import functional as F

from composer.algorithms import ModernTransformer
from composer.functional import apply_modern_transformer
from composer.models import HuggingFaceModel
from composer.testing import Task, algorithm_suite
from composer.utils.module_surgery import NoEffectWarning

COMMON = {"vocab_size": 12, "initializer_range": 0.4, "bos_token_id": None, "eos_token_id": None}
IDS = torch.randint(12, (2, 6), generator=torch.Generator().manual_seed(0))


def gpt2():
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_pdrop=0.0, **sizes, **COMMON))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=1, **sizes, **COMMON))


def texts():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(12, (24, 6))]


class WithCache(HuggingFaceModel):
    """Without a cache, transformers itself reads from the device, to look for packed samples."""

    def forward(self, batch):
        return super().forward({**batch, "use_cache": True})


test_conformance = algorithm_suite(ModernTransformer, task=Task(lambda: WithCache(gpt2()), texts))


def by_the_papers(stack, ids):
    """GPT-2 with all four changes, with the rotation as a product of complex numbers."""
    turns = torch.polar(torch.ones(6, 2), torch.arange(6)[:, None] * torch.tensor([1, 1 / 1024]))
    hidden, first = stack.wte(ids) + stack.wpe(torch.arange(6)), None
    for block in stack.h:
        q, k, v = block.attn.c_attn(block.ln_1(hidden)).view(2, 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
        q, k = (torch.complex(*F.layer_norm(one, (4,)).chunk(2, dim=-1)) * turns for one in (q, k))
        first = v if first is None else first
        scores = (q @ k.mH).real / 2 + torch.full((6, 6), -torch.inf).triu(1)
        hidden = hidden + block.attn.c_proj((scores.softmax(-1) @ ((v + first) / 2)).transpose(1, 2).flatten(2))
        hidden = hidden + block.mlp.c_proj(block.mlp.c_fc(block.ln_2(hidden)).relu() ** 2)
    return stack.ln_f(hidden)


def test_gpt2_computes_what_the_papers_describe_even_if_changed_twice_and_copied():
    model = gpt2().eval()
    expected = by_the_papers(model.transformer, IDS)
    apply_modern_transformer(model)
    apply_modern_transformer(model)
    model(IDS)
    torch.testing.assert_close(copy.deepcopy(model).transformer(IDS).last_hidden_state, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [gpt2, llama])
def test_the_cache_of_keys_and_values_gives_the_same_logits(make):
    model = make().eval()
    before = model(IDS).logits
    apply_modern_transformer(model)
    whole, cache = model(IDS).logits, model(IDS[:, :4], use_cache=True).past_key_values
    assert not whole.allclose(before, atol=1e-2)
    torch.testing.assert_close(model(IDS[:, 4:], past_key_values=cache).logits, whole[:, 4:], atol=1e-4, rtol=1e-4)


def test_recomputed_blocks_are_refused_with_a_cure_that_works():
    task = Task(lambda: HuggingFaceModel(gpt2(), gradient_checkpointing=True), texts)
    with pytest.raises(RuntimeError, match="rotary=False and value_residual=False"):
        task.fit(algorithms=[ModernTransformer()])
    assert task.fit(algorithms=[ModernTransformer(rotary=False, value_residual=False)]).state.loss.isfinite()


def test_saving_for_transformers_warns_and_the_cure_works(tmp_path):
    apply_modern_transformer(model := gpt2().eval())
    with pytest.warns(UserWarning, match="apply_modern_transformer on the loaded model"):
        model.save_pretrained(tmp_path)
    apply_modern_transformer(loaded := transformers.GPT2LMHeadModel.from_pretrained(tmp_path))
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_another_model_gets_a_warning():
    with pytest.warns(NoEffectWarning):
        apply_modern_transformer(torch.nn.Sequential(torch.nn.Linear(2, 2)))
