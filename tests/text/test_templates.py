"""The masks, under the models' own chat templates, of which TRL has copies."""

import re
from importlib.metadata import distribution

import pytest

from gpuflow.training.formats.tokens import BadRow, Encoder, NoTemplate
from support.language import CHATML, tiny_tokenizer

CHATML_TOKENS = "<|im_start|>", "<|im_end|>"
LLAMA_TOKENS = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"
GEMMA_TOKENS = "<start_of_turn>", "<end_of_turn>"
MISTRAL_TOKENS = "[INST]", "[/INST]", "[TOOL_CALLS]"
TURNS = [("user", "Hello?"), ("assistant", "Hi."), ("user", "Say Hi."), ("assistant", "Hi. Bye.")]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "track", "arguments": {"n": 7}}}
WITH_TOOLS = {
    "messages": [
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "In Oslo", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "It is there."},
    ],
    "tools": [{"type": "function", "function": {"name": "track", "description": "Finds it."}}],
}


def encoder_for(name, special):
    file = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return Encoder(tiny_tokenizer(file.read_text(), special), 4000)


def conversation(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def trained_parts(encoder, row):
    return re.findall("⟦(.*?)⟧", encoder.shown(encoder.encode(row)), re.DOTALL)


@pytest.mark.parametrize(
    ("name", "special", "form", "takes_system"),
    [
        ("smollm2", CHATML_TOKENS, "{}<|im_end|>", True),
        ("qwen2_5", CHATML_TOKENS, "{}<|im_end|>", True),
        ("llama3", LLAMA_TOKENS, "{}<|eot_id|>", True),
        ("llama3_1", LLAMA_TOKENS, "{}<|eot_id|>", True),
        ("gemma", GEMMA_TOKENS, "{}<end_of_turn>", False),
        ("gemma3", GEMMA_TOKENS, "{}<end_of_turn>", True),
        ("mistral", MISTRAL_TOKENS, " {}</s>", True),
        ("mistral_v2", MISTRAL_TOKENS, " {}</s>", True),
        ("phi3", ("<|user|>", "<|assistant|>", "<|end|>"), "{}<|end|>", True),
        ("qwen3", CHATML_TOKENS, "<think>\n\n</think>\n\n{}<|im_end|>", True),
    ],
)
def test_each_answer_and_its_end_are_trained_after_the_prompt_that_serving_gives(
    name, special, form, takes_system
):
    encoder = encoder_for(name, special)
    row = conversation(*[("system", "Be brief.")] * takes_system, *TURNS)
    assert trained_parts(encoder, row) == [form.format("Hi."), form.format("Hi. Bye.")]
    shown = re.sub("[⟦⟧]", "", encoder.shown(encoder.encode(row)))
    for stop, answer in ((-3, "Hi."), (-1, "Hi. Bye.")):
        served = encoder.tokenizer.apply_chat_template(
            row["messages"][:stop], tokenize=False, add_generation_prompt=True
        )
        assert served + form.format(answer) in shown
        assert ("Be brief." in served) == takes_system
    assert encoder.tokenizer.decode(encoder.stop_tokens[:1]) == form.partition("{}")[2]


def test_only_a_template_that_rewrites_earlier_turns_takes_a_sequence_for_each_answer():
    def sequences(name):
        return encoder_for(name, CHATML_TOKENS).encode(conversation(*TURNS)).sequences()

    assert (len(sequences("qwen2_5")), len(sequences("qwen3"))) == (1, 2)


@pytest.mark.parametrize(
    ("name", "special", "end"),
    [("qwen2_5", CHATML_TOKENS, "<|im_end|>"), ("llama3_1", LLAMA_TOKENS, "<|eot_id|>")],
)
def test_a_tool_call_is_trained_and_its_result_is_not(name, special, end):
    call, answer = trained_parts(encoder_for(name, special), WITH_TOOLS)
    assert '"track"' in call and '{"n": 7}' in call and call.endswith(end)
    assert answer == f"It is there.{end}" and "Oslo" not in call


def test_what_a_template_would_drop_or_refuse_is_an_error():
    plain = encoder_for("smollm2", CHATML_TOKENS)
    with pytest.raises(BadRow, match="leaves its tools out"):
        plain.encode(WITH_TOOLS)
    with pytest.raises(BadRow, match="leaves its tool calls out"):
        plain.encode({"messages": WITH_TOOLS["messages"]})
    with_system = conversation(("system", "Be brief."), *TURNS)
    with pytest.raises(BadRow, match="refuses it: System role not supported"):
        encoder_for("gemma", GEMMA_TOKENS).encode(with_system)
    silent = CHATML.replace("in messages", "in messages if turn.role != 'system'")
    with pytest.raises(BadRow, match="leaves its system turn out"):
        Encoder(tiny_tokenizer(silent), 100).encode(with_system)


def test_a_template_with_no_end_token_gets_the_models_own():
    template = (
        "{% for turn in messages %}### {{ turn.role }}:\n{{ turn.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    )
    parts = trained_parts(Encoder(tiny_tokenizer(template), 100), conversation(*TURNS))
    assert parts == ["Hi.</s>", "Hi. Bye.</s>"]


def test_a_turn_of_no_weight_is_only_context():
    row = conversation(*TURNS)
    row["messages"][1]["weight"] = 0
    assert trained_parts(Encoder(tiny_tokenizer(), 100), row) == ["Hi. Bye.<|im_end|>"]


def test_with_no_template_a_completion_follows_its_prompt_as_it_is():
    encoder = Encoder(tiny_tokenizer(None), 100)
    encoded = encoder.encode({"prompt": "Q: Who? A:", "completion": " Me"})
    assert encoder.shown(encoded) == "<s>Q: Who? A:⟦ Me</s>⟧"
    assert encoder.shown(encoder.encode({"text": "Once"})) == "<s>⟦Once</s>⟧"
    assert encoder.shown(encoder.encode({"text": "<s>Once</s>\n"})) == "<s>⟦Once</s>⟧"
    with pytest.raises(NoTemplate):
        encoder.encode(conversation(*TURNS))


def test_a_long_document_is_trained_whole_in_pieces_and_ends_once():
    encoder, text = Encoder(tiny_tokenizer(), 20), "The café 🙂 is open. " * 30
    pieces = [encoder.encode(each) for each in encoder.pieces({"text": text})]
    assert max(len(each.tokens) for each in pieces) <= 20
    assert "".join(encoder.tokenizer.decode(each.tokens[1:]) for each in pieces) == f"{text}</s>"
