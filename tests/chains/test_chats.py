"""ChatTokens, against the masks that transformers gives for TRL's templates with markers."""

import copy
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import assert_same_tree, whole


def template(name):
    """TRL is only looked for, as importing it is slow."""
    if (spec := find_spec("trl")) is None:
        raise ModuleNotFoundError("No module named 'trl'")
    return (Path(spec.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")


def without_markers(text):
    """An empty `if` takes each one's place, so that the same white space is trimmed."""
    return re.sub(r"({%-?\s*)(?:end)?generation(\s*-?%})", r"\1 if 0 %}{% endif \2", text)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's", "parameters": CITY},
    }
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
TURNS = [
    user("¿Qué tal?"),
    assistant("Très bien, 你好 🙂."),
    user("Très bien"),
    assistant("Très bien."),
]
CHATS = {
    "one answer": {"messages": TURNS[:2]},
    "several turns": {"messages": [*TURNS, user("Unanswered")]},
    "system": {"messages": [{"role": "system", "content": "Sé breve."}, *TURNS]},
    "tools": {
        "messages": [
            user("Wetter in Köln?"),
            assistant("", tool_calls=[CALL]),
            {"role": "tool", "name": "weather", "content": "12 °C"},
            assistant("Es sind 12 °C."),
        ],
        "tools": TOOLS,
    },
}
WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "olmo3_instruct", "lfm2", "smollm3"]
WITHOUT_TOOLS = ["llama3", "gemma3", "cohere2", "mistral", "phi3", "phi4", "smollm2"]
CASES = [
    (family, chat)
    for family in WITH_TOOLS + WITHOUT_TOOLS
    for chat in CHATS
    if chat != "tools" or family in WITH_TOOLS
]


@pytest.fixture(scope="module")
def using(tokenizer):
    def with_template(text):
        other = copy.copy(tokenizer)
        other.chat_template = text
        return other

    return with_template


def reference(tokenizer, row):
    found = tokenizer.apply_chat_template(
        row["messages"], tools=row.get("tools"), return_dict=True, return_assistant_tokens_mask=True
    )
    assert any(found["assistant_masks"])
    return {
        "input_ids": np.int32(found["input_ids"]),
        "loss_mask": np.int8(found["assistant_masks"]),
    }


def learnt(tokenizer, row, **options):
    found = jdl.ChatTokens(tokenizer, **options)(row)
    return tokenizer.decode(found["input_ids"][found["loss_mask"] == 1])


@pytest.mark.parametrize(("family", "chat"), CASES)
def test_the_mask_is_that_of_the_markers(using, family, chat):
    marked = template(f"{family}_training")
    found = jdl.ChatTokens(using(without_markers(marked)))(CHATS[chat])
    assert_same_tree(found, reference(using(marked), CHATS[chat]))


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "gemma3", "cohere2", "phi3", "smollm2"])
def test_a_stock_template(using, family):
    found = jdl.ChatTokens(using(template(family)))(CHATS["system"])
    assert_same_tree(found, reference(using(template(f"{family}_training")), CHATS["system"]))


def test_special_tokens_and_one_end_token_on_each_backend(backend):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = jdl.as_dataset([CHATS["system"]]).map(jdl.ChatTokens(tokenizer))
    batch = whole(chats.pack(80, tokenizer.eos_token_id), backend)
    tokens = tokenizer.apply_chat_template(CHATS["system"]["messages"])["input_ids"]
    assert batch["inputs"][batch["segment_ids"] > 0].tolist() == tokens
    text = tokenizer.decode(batch["targets"][batch["targets"] != -100])
    assert text == "Très bien, 你好 🙂.<|im_end|>\nTrès bien.<|im_end|>\n"


@pytest.mark.parametrize(
    ("family", "last"),
    [
        ("qwen3", "<think>\n\n</think>\n\nTrès bien.<|im_end|>\n"),
        ("gptoss", "Très bien.<|return|>"),
    ],
)
def test_a_template_that_rewrites_turns_offers_the_last(using, family, last):
    tokenizer = using(template(family))
    chats = jdl.as_dataset([CHATS["system"]]).map(jdl.ChatTokens(tokenizer))
    with pytest.raises(ValueError, match="rewrites earlier turns.*learn='last'"):
        whole(chats, on_error="skip")
    found = learnt(tokenizer, CHATS["system"], learn="last")
    assert found.endswith(last) and "🙂" not in found and "assistant" not in found


def test_a_prompt_that_opens_the_reasoning(using):
    tokenizer = using(template("nemotron_3_nano"))
    with pytest.raises(ValueError, match="where the answer starts.*reasoning_content"):
        learnt(tokenizer, TURNS[:2])
    found = learnt(tokenizer, [user("Hi"), assistant("Yes", reasoning_content="Hm")])
    assert found.split() == ["Hm", "</think>", "Yes<|im_end|>"]


TURN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
PLAIN = TURN + "{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.mark.parametrize("text", [TURN, TURN + "<assistant>"], ids=["never", "always"])
def test_a_template_that_ignores_the_generation_prompt(using, text):
    with pytest.raises(ValueError, match="add_generation_prompt|where the answer starts"):
        learnt(using(text), TURNS[:2])


def test_a_template_that_drops_plain_text(using):
    tokenizer = using(template("smolvlm"))
    with pytest.raises(ValueError, match="list of parts"):
        learnt(tokenizer, TURNS[:2])
    turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS[:2]]
    assert learnt(tokenizer, turns).startswith(" Très bien, 你好")


def test_a_chat_that_the_assistant_opens(using):
    turns = [assistant("Hello"), assistant("Anyone"), user("Yes"), assistant("Good")]
    found = learnt(using(template("smollm2")), turns)
    assert found == "Hello<|im_end|>\nAnyone<|im_end|>\nGood<|im_end|>\n"


def test_a_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(chat_template=PLAIN)
    assert learnt(tokenizer, TURNS) == "Très bien, 你好 🙂.<end>Très bien.<end>"


def test_chats_from_parquet(using, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [CHATS["tools"], CHATS["system"]]
    columns = {
        "turns": [row["messages"] for row in rows],
        "functions": [json.dumps(TOOLS), None],
        "id": [7, 8],
    }
    pq.write_table(pa.table(columns), tmp_path / "chats.parquet")
    tokenize = jdl.ChatTokens(using(template("llama3_1")), messages="turns", tools="functions")
    marked = using(template("llama3_1_training"))
    for found, row, number in zip(jdl.FileDataset(tmp_path).map(tokenize), rows, (7, 8)):
        assert_same_tree(found, {"id": number, **reference(marked, row)})


def test_a_template_that_ends_its_last_turn_with_another_token(using):
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        learnt(using(template("olmo3_instruct")), TURNS)


def test_a_template_with_no_end_token(using):
    glm = using(template("glm4moe"))
    with pytest.raises(ValueError, match="no end token after turn 1.*learn='last'"):
        learnt(glm, [user("Hi"), assistant("", tool_calls=[CALL]), *CHATS["tools"]["messages"][2:]])
    assert learnt(glm, TURNS, learn="last").endswith("Très bien.")


def test_reasoning_is_no_header(using):
    turns = [user("Hi"), assistant("Yes", reasoning_content="Hm")]
    assert "[THINK]Hm[/THINK]Yes" in learnt(using(template("mistral_medium_3_5")), turns)


def test_a_template_that_drops_the_system_turn(using):
    with pytest.raises(ValueError, match="drops the system turn"):
        learnt(using(template("mistral_nemo")), CHATS["system"], learn="last")


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "model", "content": "Yes"}, "role 'model'"),
        (assistant("", tool_responses=[{"name": "weather"}]), "role 'tool'"),
        (assistant("", tool_calls=[{"function": {"arguments": {"a": None}}}]), "null argument"),
    ],
)
def test_turns_that_would_be_learnt_wrongly(using, turn, message):
    with pytest.raises(ValueError, match=message):
        learnt(using(PLAIN), [user("Hi"), turn])


def test_mistakes(using, tokenizer):
    with pytest.raises(TypeError, match="AutoTokenizer"):
        jdl.ChatTokens("gpt2")
    with pytest.raises(ValueError, match="no chat template"):
        jdl.ChatTokens(tokenizer)
    with pytest.raises(TypeError, match="names of fields"):
        jdl.ChatTokens(using(PLAIN), tools=TOOLS)
    with pytest.raises(ValueError, match="learn must be"):
        jdl.ChatTokens(using(PLAIN), learn="all")
    with pytest.raises(ValueError, match=r"no field 'messages'.*\['chat'\]"):
        learnt(using(PLAIN), {"chat": TURNS})
    with pytest.raises(ValueError, match="no field 'tool'"):
        learnt(using(PLAIN), CHATS["tools"], tools="tool")
    with pytest.raises(ValueError, match="list of turns"):
        learnt(using(PLAIN), [{"from": "human", "value": "Hi"}])


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_rows_variables_reach_the_template(using, stored):
    tokenizer = using("{{ mode | default('') }}{{ other | default('') }}" + template("qwen2_5"))
    row = {"messages": TURNS, "chat_template_kwargs": stored({"mode": "Brief.", "other": None})}
    found = jdl.ChatTokens(tokenizer)(row)
    expected = tokenizer.apply_chat_template(TURNS, mode="Brief.")["input_ids"]
    assert found["input_ids"].tolist() == expected and set(found) == {"input_ids", "loss_mask"}
