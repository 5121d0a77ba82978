"""Compressed models through save_pretrained and Trainer."""

import pytest
import safetensors.torch
import torch

import hashweave as hw
from tests.compression.support import Mixed, size_of, some_ids

transformers = pytest.importorskip("transformers")
huggingface_hub = pytest.importorskip("huggingface_hub")

IDS = torch.arange(1, 17).view(2, 8)
SIZES = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    config = transformers.GPT2Config(**SIZES, n_positions=8, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def llama():
    """Its rotary buffers are in no state_dict."""
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=64)).bfloat16()


def compressed(model, **settings):
    hw.compress(model, size_of(model) // 4, **settings)
    return model.eval()


def quantized(model):
    hw.quantize(model, "8kB")
    return model.eval()


def tied_tables_stay():
    return compressed(gpt2(), exclude="lm_head")


def two_memories_of_parts():
    model = gpt2().eval()
    hw.compress(model.transformer.h[0].mlp, "4kB")
    hw.compress(model.transformer.h[0].attn, "4kB")
    return model


@pytest.mark.parametrize(
    ("build", "shard"),
    [
        (lambda: compressed(gpt2()), "1GB"),
        (lambda: compressed(llama()), "2KB"),
        (tied_tables_stay, "1GB"),
        (two_memories_of_parts, "1GB"),
    ],
)
def test_a_saved_model_loads_with_the_same_outputs(tmp_path, build, shard):
    model = build()
    model.generation_config.max_length = 7
    keys = list(model.state_dict())
    model.save_pretrained(tmp_path / "first", max_shard_size=shard)
    hw.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = hw.from_pretrained(tmp_path / "second", transformers.AutoModelForCausalLM)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert size_of(loaded) == size_of(model)
    assert (tmp_path / "second/model.safetensors").stat().st_size < size_of(model) + 8000
    assert list(model.state_dict()) == list(loaded.state_dict()) == keys
    assert loaded.generation_config.max_length == 7
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_quantised_model_stores_its_codes_once_and_keeps_its_head_tied(tmp_path):
    model = gpt2().eval()
    report = hw.quantize(model, "8kB", data=[{"input_ids": IDS}])
    model.save_pretrained(tmp_path / "first")
    hw.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = hw.from_pretrained(tmp_path / "second")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert loaded.lm_head.memory is loaded.transformer.wte.memory
    assert loaded.lm_head.scheme is loaded.transformer.wte.scheme
    stored = safetensors.torch.load_file(tmp_path / "second/model.safetensors")
    assert sum(tensor.nbytes for tensor in stored.values()) < report.bytes_after + 200
    assert loaded.generate(IDS[:1, :2], max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    with pytest.raises(ValueError, match=r"hashweave\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")


def test_other_ways_to_load_fail(tmp_path):
    model = compressed(gpt2())
    model.save_pretrained(tmp_path)
    for kind in (transformers.AutoModel, transformers.AutoModelForCausalLM, transformers.GPT2LMHeadModel):
        with pytest.raises(ValueError, match=r"hashweave\.from_pretrained"):
            kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path, config=model.config)
    with pytest.raises(RuntimeError, match="mismatch"):  # as a Trainer resumes
        gpt2().load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    with pytest.raises(ValueError, match="not a GPT2Model"):
        hw.from_pretrained(tmp_path, transformers.AutoModel)


def test_an_uncompressed_model_with_the_same_config_saves_as_ever(tmp_path):
    model = compressed(gpt2())
    model.save_pretrained(tmp_path)
    plain = transformers.GPT2LMHeadModel(model.config).eval()
    plain.save_pretrained(tmp_path)
    assert torch.equal(type(plain).from_pretrained(tmp_path)(IDS).logits, plain(IDS).logits)
    with pytest.raises(ValueError, match="no compressed model"):
        hw.from_pretrained(tmp_path)


@pytest.mark.parametrize("shrunk", [compressed, quantized])
def test_trainer_resumes_and_keeps_the_best_model(tmp_path, shrunk):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]

    def trained(seed, folder, checkpoint=None, **settings):
        torch.manual_seed(seed)
        arguments = transformers.TrainingArguments(
            str(tmp_path / folder),
            max_steps=4,
            learning_rate=0.01,
            save_steps=2,
            eval_steps=2,
            eval_strategy="steps",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        trainer = transformers.Trainer(shrunk(gpt2()), arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model.eval()(IDS).logits

    # The highest loss counts as the best, which makes that the earlier checkpoint's.
    best = trained(0, "a", load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    last = hw.from_pretrained(tmp_path / "a/checkpoint-4")(IDS).logits
    assert torch.equal(best, hw.from_pretrained(tmp_path / "a/checkpoint-2")(IDS).logits)
    assert not torch.equal(best, last)
    torch.testing.assert_close(trained(1, "b", str(tmp_path / "a/checkpoint-2")), last)


class Custom(torch.nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.net = Mixed()

    def forward(self, ids):
        return {"loss": self.net(ids).square().mean()}


@pytest.mark.parametrize("shrunk", [compressed, quantized])
def test_a_model_of_no_class_of_transformers(tmp_path, shrunk):
    pytest.importorskip("accelerate")
    model = shrunk(Custom())
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, report_to="none")
    transformers.Trainer(model, arguments, train_dataset=[{"ids": ids} for ids in some_ids()]).train()
    model.save_pretrained(tmp_path / "mixin")
    from_trainer = shrunk(Custom())
    from_trainer.load_state_dict(safetensors.torch.load_file(tmp_path / "checkpoint-1/model.safetensors"))
    from_mixin = shrunk(Custom())
    safetensors.torch.load_model(from_mixin, tmp_path / "mixin/model.safetensors")
    for loaded in (from_trainer, from_mixin):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="mismatch"):
        Custom.from_pretrained(tmp_path / "mixin")
