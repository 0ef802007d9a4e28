"""Which tokens of a chat count in the loss, and what a model is given to continue."""

import numpy as np
import pytest

import onward
from onward.data.text.tokenizer import end_token_ids, load_tokenizer
from tests.data.text import tiny
from tests.data.text.tiny import chat, counted_texts, save_tokenizer, tokens_of, write_lines

FAMILIES = {
    "chatml": (tiny.CHATML, "bytes", "{}<|im_end|>"),
    "llama 2": (tiny.LLAMA_2, "words", "{} </s>"),
    "mistral": (tiny.MISTRAL, "words", "{}</s>"),
    "llama 3": (tiny.LLAMA_3, "bytes", "{}<|eot_id|>"),
    "gemma": (tiny.GEMMA, "bytes", "{}<end_of_turn>"),
}
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' and WHICH %}"
    "{% generation %}{{ m.content + INSIDE }}{% endgeneration %}{{ OUTSIDE }}"
    "{% else %}{{ m.content + '<|im_end|>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def marked(inside="<|im_end|>", outside="\n", which="true"):
    return MARKED.replace("INSIDE", repr(inside)).replace("OUTSIDE", repr(outside)).replace("WHICH", which)


def load(folder, chats, **options):
    file = write_lines(folder / "chats.jsonl", [{"messages": each} for each in chats])
    return onward.load_data(file, tokenizer=folder, **options)


def random_chats(words):
    rng = np.random.default_rng(0)
    for _ in range(25):
        texts = [" ".join(rng.choice(words, rng.integers(1, 4))) for _ in range(rng.integers(2, 8))]
        yield chat(*texts, system=rng.choice(["", "Paris"]).item())


# An answer often repeats the question, or looks like a part of the template.
WORDS = ["Paris", "assistant", "user", "a\n\nb", "[/INST]", "model", "Hello"]


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_answers_and_their_end_tokens_count(tmp_path, family):
    template, pieces, answer = FAMILIES[family]
    tokenizer = save_tokenizer(tmp_path, template, pieces)
    chats = list(random_chats(WORDS))
    undated = template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    data = load(tmp_path, chats)
    for index, messages in enumerate(chats):
        example = data[index]
        expected = tokenizer.apply_chat_template(messages, chat_template=undated)["input_ids"]
        assert tokens_of(example) == expected
        assert example["y"].tolist() == expected[1:]
        assert expected[:2] != [tokenizer.bos_token_id] * 2
        answers = [answer.format(each["content"]) for each in messages if each["role"] == "assistant"]
        assert counted_texts(tokenizer, example) == answers


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_what_precedes_the_counted_tokens_in_training(tmp_path, family):
    template, pieces, answer = FAMILIES[family]
    tokenizer = save_tokenizer(tmp_path, template, pieces)
    data = load(tmp_path, [chat("Hi", "Hello", "France?", "Paris"), chat("Hi", "Hello", "France?")])
    encoding = data.own_encoding()
    answered, unanswered = data.encoded(encoding, labelled=False).examples(np.arange(2))
    start = np.flatnonzero(~data[0]["mask"][: np.flatnonzero(data[0]["mask"])[-1]])[-1] + 2
    assert answered["x"].tolist() == unanswered["x"].tolist() == tokens_of(data[0])[:start]
    assert (answered["prompt"], answered["reference"]) == ("France?", "Paris")
    assert (unanswered["prompt"], unanswered["reference"]) == ("France?", "")
    ends = tokenizer.convert_ids_to_tokens(end_token_ids(encoding))
    assert set(ends) == {"</s>", answer.format("").strip()}
    assert load_tokenizer(encoding).chat_template == template


@pytest.mark.parametrize("which", ["true", "loop.last"])
def test_the_mask_is_that_of_transformers_where_the_template_has_marks(tmp_path, which):
    tokenizer = save_tokenizer(tmp_path, marked(which=which))
    chats = list(random_chats([*WORDS, "\n", " ", "é🙂", "<|im_end|>"]))
    data = load(tmp_path, chats)
    for index, messages in enumerate(chats):
        expected = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        assert data[index]["mask"].tolist() == expected["assistant_masks"][1:]


def test_a_template_without_marks_gives_the_mask_of_the_same_one_with_them(tmp_path):
    reference = save_tokenizer(tmp_path / "marked", marked())
    save_tokenizer(tmp_path, marked().replace("{% generation %}", "").replace("{% endgeneration %}", ""))
    chats = list(random_chats([*WORDS, "\n", " ", "é🙂", "<|im_end|>"]))
    data = load(tmp_path, chats)
    for index, messages in enumerate(chats):
        expected = reference.apply_chat_template(messages, return_assistant_tokens_mask=True)
        assert data[index]["mask"].tolist() == expected["assistant_masks"][1:]


@pytest.mark.parametrize("template", [marked("", "<|im_end|>\n"), marked("<|im_end|>\n", "")])
def test_marks_that_miss_the_end_token_or_go_past_it_are_corrected(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path, template)
    example = load(tmp_path, [chat("a", "b", "c", "d")])[0]
    assert counted_texts(tokenizer, example) == ["b<|im_end|>", "d<|im_end|>"]


def test_reasoning_and_tool_calls_count_as_the_template_writes_them(tmp_path):
    tokenizer = save_tokenizer(tmp_path, tiny.QWEN_3)
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    with_tool = [*chat("a"), call, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "d"}]
    data = load(tmp_path, [chat("a", "<think>x</think>b", "c", "<think>y</think>d"), with_tool])
    assert counted_texts(tokenizer, data[0]) == ["b<|im_end|>", "<think>\ny\n</think>\n\nd<|im_end|>"]
    assert counted_texts(tokenizer, data[1]) == [
        '{"name": "add"}<|im_end|>',
        "<think>\n\n</think>\n\nd<|im_end|>",
    ]


def test_the_header_stays_out_if_the_template_has_no_generation_prompt(tmp_path):
    tokenizer = save_tokenizer(tmp_path, tiny.CHATML.replace("add_generation_prompt", "false"))
    data = load(tmp_path, [chat("a", "b")])
    assert counted_texts(tokenizer, data[0]) == ["b<|im_end|>"]
    [prompt] = data.encoded(data.own_encoding(), labelled=False).examples(np.arange(1))
    assert tokenizer.decode(prompt["x"]).endswith("a<|im_end|>\n<|im_start|>assistant\n")


def test_other_spellings_of_a_chat(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    turns = chat("a", "b", "c", "d")
    names = {"user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[each["role"]], "value": each["content"]} for each in turns]
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]
    unweighted = [turns[0], turns[1] | {"weight": 0}, *turns[2:]]
    both = ["b<|im_end|>", "d<|im_end|>"]
    for row, expected in [
        ({"conversations": sharegpt}, both),
        ({"messages": parts}, both),
        ({"messages": unweighted}, both[1:]),
        ({"prompt": turns[:3], "completion": turns[3:]}, both[1:]),
    ]:
        example = onward.load_data([row], tokenizer=tmp_path)[0]
        assert tokens_of(example) == tokenizer.apply_chat_template(turns)["input_ids"]
        assert counted_texts(tokenizer, example) == expected


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, chat("a", "b"), "has no chat template"),
        (
            "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}",
            chat("a", "b"),
            "can't tell",
        ),
        ("{{ messages[-2:] | map(attribute='content') | join }}</s>", chat("a", "b", "c", "d"), "can't tell"),
        (tiny.LLAMA_2, chat("a") + chat("b", "c"), "on line 1 of chats.jsonl.*Roles must alternate"),
        (tiny.CHATML, [{"role": "asistant", "content": "a"}], "unknown role 'asistant' on line 1"),
        (tiny.CHATML, [{"role": "user", "text": "a"}], "lacks a role or a content"),
        (tiny.CHATML, [{"role": "user", "content": [{"type": "image"}]}], "Give each message a text"),
        (tiny.CHATML, chat("a", "\ud83d"), "invalid character"),
    ],
)
def test_what_cannot_be_masked_is_refused(tmp_path, template, messages, message):
    save_tokenizer(tmp_path, template)
    with pytest.raises(onward.UsageError, match=message):
        load(tmp_path, [messages])
