"""The loss and its gradients, beside transformers' own."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from gpuflow.training.formats.tokens import TRAINED
from gpuflow.training.trainer.text.packing import Buckets, group
from support.language import LORA, load, tickets, tiny_model

pytestmark = pytest.mark.slow

ROWS = [*tickets(5), {"messages": [turn for row in tickets(2, 1) for turn in row["messages"]]}]


def gradients(network):
    return {name: each.grad for name, each in network.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "mamba"])
def test_the_loss_and_gradients_are_transformers_own_packed_or_not(tmp_path, kind, packs):
    model = load(tiny_model(tmp_path, kind), packs=packs)
    assert model.packs == (packs and kind != "mamba")
    rows = [model.encode(row) for row in ROWS]
    assert 1 < len(model.passes(rows)) < len(rows)
    loss, right, tokens = model(rows).sum(0)
    (loss / tokens).backward()

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).train()
    inputs = torch.zeros(len(rows), max(len(row.tokens) for row in rows), dtype=torch.int64)
    labels, mask = torch.full_like(inputs, -100), torch.zeros_like(inputs)
    for at, (ids, marks) in enumerate(rows):
        inputs[at, : len(ids)], mask[at, : len(ids)] = torch.tensor(ids), 1
        labels[at, : len(ids)] = torch.tensor(np.where(marks & TRAINED, ids, -100))
    expected = theirs(input_ids=inputs, attention_mask=mask, labels=labels)
    expected.loss.backward()
    torch.testing.assert_close(loss / tokens, expected.loss)
    assert tokens == (labels != -100).sum()
    assert right == (expected.logits.argmax(2)[:, :-1] == labels[:, 1:]).sum()
    torch.testing.assert_close(gradients(model.network), gradients(theirs), atol=2e-5, rtol=1e-3)


def test_a_packed_row_is_the_same_whatever_it_is_packed_with(base):
    model = load(base, pass_tokens=10_000)
    rows = [model.encode(row) for row in ROWS]
    (one,) = model.passes(rows)
    assert one.inputs.shape == (1, sum(len(row.tokens) - 1 for row in rows))
    torch.testing.assert_close(model(rows), torch.cat([model([row]) for row in rows]))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_padding_a_pass_to_its_bucket_changes_no_loss_and_no_gradient(tmp_path, kind):
    model, found = load(tiny_model(tmp_path, kind), pass_tokens=10_000), []
    (exact,) = model.passes([model.encode(row) for row in ROWS])
    padded = Buckets().fill(exact)
    assert padded.inputs.shape[1] > exact.inputs.shape[1]
    # The CPU's attention takes no empty sequences.
    padded = padded._replace(sequences=tuple(filter(None, padded.sequences)))
    for given, real_rows in ((exact, len(ROWS)), (padded, 1)):
        model.zero_grad()
        loss, _, tokens = model(given)[:real_rows].sum(0)
        (loss / tokens).backward()
        found.append((loss, tokens, gradients(model.network)))
    torch.testing.assert_close(*found)


def test_passes_of_all_sizes_come_to_few_shapes_with_little_padding(base):
    model, buckets, dice = load(base, pass_tokens=8192), Buckets(), np.random.default_rng(0)
    rows, shapes = [model.encode(row) for row in ROWS], []
    for count in [60, *dice.integers(1, 60, 300)]:
        (exact,) = model.passes([rows[at] for at in dice.integers(len(rows), size=count)])
        padded, tokens = buckets.fill(exact).with_offsets(), exact.inputs.shape[1]
        assert 0 <= padded.inputs.shape[1] - tokens < max(128, tokens / 8)
        assert padded.sequences[-1] == padded.inputs.shape[1]
        shapes.append((padded.inputs.shape[1], len(padded.sequences), len(padded.targets)))
    assert len(set(shapes)) < 32


def test_attention_is_kept_from_the_kernels_that_compile_for_each_length(base):
    torch.backends.cuda.enable_cudnn_sdp(True)
    load(base)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_computing_activations_again_changes_no_gradient(base):
    found = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model = load(base, LORA)
        if recomputes:
            model.network.activation_checkpointing_enable({"use_reentrant": False})
        model([model.encode(row) for row in ROWS])[:, 0].sum().backward()
        found.append(gradients(model.network))
    assert all("lora" in name for name in found[0]) and any(map(torch.any, found[0].values()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("packs", [True, False])
def test_no_pass_is_over_its_limit_unless_one_row_is(base, packs):
    model = load(base)
    rows = [model.encode(row) for row in ROWS * 3]
    for limit in (1, 70, 200):
        groups = group(rows, limit, packs)
        assert sorted(number for each in groups for number, _ in each) == [*range(len(rows))]
        for lengths in ([len(row.tokens) for _, row in each] for each in groups):
            size = sum(lengths) if packs else len(lengths) * max(lengths)
            assert size <= limit or len(lengths) == 1


def test_answers_are_transformers_own_whatever_they_are_batched_with(base):
    model, theirs = load(base), AutoModelForCausalLM.from_pretrained(base)
    prompts = [model.encoder.prompt({"messages": row["messages"][:1]}) for row in ROWS]
    answers, stops = model.answer(prompts, 6), model.encoder.stop_tokens
    assert {each["finished"] for each in answers} == {True, False}
    for prompt, found in zip(prompts, answers, strict=True):
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": stops}
        tokens = theirs.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        text = model.tokenizer.decode([each for each in tokens if each not in stops]).strip()
        assert found == {"answer": text, "finished": tokens[-1] in stops}
