"""Packed batches in transformers' own models."""

from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import default_collate
from transformers import (
    AutoModelForCausalLM,
    BloomConfig,
    GPT2Config,
    JambaConfig,
    LlamaConfig,
    MambaConfig,
    MixtralConfig,
    MptConfig,
)

from lightning_distpart import MultiTask, Packed, PartitionedDataModule, PartitionedLoader, Stream, token_weight
from tests.toys import fit

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.5,
}
CONFIGS = {"gpt2": lambda: GPT2Config(**SIZES), "llama": lambda: LlamaConfig(intermediate_size=48, **SIZES)}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_packed_batchs_loss_is_the_token_mean_over_its_documents(name, attention):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation=attention).eval()
    lengths = [2, 31, 7, 12, 5, 19, 3, 9, 26, 14]
    tokens = [torch.randint(99, (length,)) for length in lengths]
    samples = [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
    sums = [model(input_ids=ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in tokens]
    expected = sum(sums) / (sum(lengths) - len(lengths))
    for source in (Packed(samples, 48, lengths=lengths, pad_value=98), Packed(Stream(samples), 48)):
        (batch,) = PartitionedLoader(source, batch_size=3)
        assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, abs=1e-5)
        # The same rows without their boundaries, to show that the comparison can fail.
        assert abs(model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item() - expected) > 1e-3


class Trained(L.LightningModule):
    def __init__(self, config, **arguments):
        super().__init__()
        torch.manual_seed(0)
        config.initializer_range = 0.02  # as a new model has it, in which a leak is at its weakest
        self.model, self.arguments, self.calls = AutoModelForCausalLM.from_config(config), arguments, 0
        self.model.get_input_embeddings().register_forward_hook(self.count)

    def count(self, *_):
        self.calls += 1

    def training_step(self, batch):
        batch = batch.get("batch", batch)
        return self.model(**batch, **self.arguments).loss * token_weight((batch["labels"] != -100).sum())

    def validation_step(self, batch):
        self.model(**batch, **self.arguments)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def packed(**options):
    drawn = torch.Generator().manual_seed(0)
    documents = [torch.randint(99, (5 + number % 9,), generator=drawn) for number in range(40)]
    return Packed(Stream([{"input_ids": ids, "labels": ids} for ids in documents]), 32, **options)


def with_a_mask(rows):
    batch = default_collate(rows)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def train(model, source, val=None, collate_fn=None, **options):
    data = PartitionedDataModule(source, val, batch_size=2, collate_fn=collate_fn, seed=0)
    torch.manual_seed(1)
    return fit(data, model, max_steps=3, **options)


LEAKY = {
    "bloom": lambda: BloomConfig(**SIZES),
    "mpt": lambda: MptConfig(**SIZES),
    "mamba": lambda: MambaConfig(**SIZES),
    "jamba": lambda: JambaConfig(
        intermediate_size=48, num_key_value_heads=2, num_experts=2, use_mamba_kernels=False, **SIZES
    ),
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("config", "arguments", "collate_fn", "remedy"),
    [
        *((config, {}, None, "with use_cache=False") for config in CONFIGS.values()),
        (CONFIGS["llama"], {"use_cache": False}, with_a_mask, "without an attention_mask"),
        *((config, {"use_cache": False}, None, "ignores position_ids, so use Bucketed") for config in LEAKY.values()),
    ],
)
def test_documents_that_see_each_other_are_refused_before_the_first_step(
    config, arguments, collate_fn, remedy, precision
):
    model = Trained(config(), **arguments)
    with pytest.raises(ValueError, match=f"see each other.*{remedy}.*isolate=False"):
        train(model, packed(), collate_fn=collate_fn, precision=precision)
    assert model.global_step == 0
    assert train(Trained(config(), **arguments), packed(isolate=False), collate_fn=collate_fn).global_step == 3


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", [*CONFIGS, "experts"])
def test_the_check_costs_two_forward_passes_and_changes_nothing(name, precision):
    def run(**options):
        experts = partial(MixtralConfig, intermediate_size=48, num_key_value_heads=2, **SIZES)
        model = Trained(CONFIGS.get(name, experts)(), use_cache=False)
        train(model, packed(**options), packed(**options), precision=precision, val_check_interval=2)
        return model.calls, [one.tolist() for one in model.parameters()]

    (calls, weights), (plain_calls, plain_weights) = run(), run(isolate=False)
    assert calls == plain_calls + 2 and weights == plain_weights


def test_a_task_and_a_validation_that_calls_the_model_in_another_way_are_checked():
    class Forgetful(Trained):
        def validation_step(self, batch):
            self.model(**batch)

    with pytest.raises(ValueError, match="see each other"):
        train(Forgetful(CONFIGS["llama"](), use_cache=False), packed(), packed(), val_check_interval=1)
    with pytest.raises(ValueError, match="see each other"):
        train(Trained(CONFIGS["llama"]()), MultiTask({"a": packed()}, weights=[1], steps_per_epoch=3))
