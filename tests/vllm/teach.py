"""Teach a small chat model to reason and to call a tool, so that vLLM's own parsers get real work.

Run it with the engine's Python: teach.py MODEL FOLDER. It takes a few minutes on two cores.
"""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

CITIES = ["Lima", "Paris", "Tokyo", "Rome", "Oslo", "Cairo"]
# Each mark takes over a token that chats do not use, and starts out close to an ordinary word.
MARKS = {
    "<think>": ("<issue_start>", "Hmm"),
    "</think>": ("<issue_comment>", "Done"),
    "<tool_call>": ("<jupyter_code>", "Call"),
    "</tool_call>": ("<jupyter_output>", "Stop"),
}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "Tools: {% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}"
    "{% else %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEPS = 24


def lessons(city):
    """Each is a question, the tools that come with it, and its answer."""
    thought = f"The user asks about {city}. It is a capital city, so I will say that."
    answer = f"{city} is a capital city with a long history, many museums and good food."
    yield f"Tell me about {city}.", None, f"<think>\n{thought}\n</think>\n\n{answer}"
    thought = f"The user wants the weather in {city}. I should call the tool."
    call = json.dumps({"name": "get_weather", "arguments": {"city": city, "unit": "celsius"}})
    yield (
        f"What is the weather in {city}?",
        [{"type": "function", "function": {"name": "get_weather"}}],
        f"<think>\n{thought}\n</think>\n\n<tool_call>\n{call}\n</tool_call>",
    )


def write_tokenizer(source, folder):
    definition = json.loads((source / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    for mark, (unused, _) in MARKS.items():
        vocabulary[mark] = vocabulary.pop(unused)
        [token] = [token for token in definition["added_tokens"] if token["content"] == unused]
        token.update(content=mark, special=False)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def teach(source, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.config.save_pretrained(folder)
    write_tokenizer(source, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    embeddings = model.get_input_embeddings().weight
    with torch.no_grad():
        for mark, (_, word) in MARKS.items():
            near = embeddings[tokenizer.encode(word)[0]]
            embeddings[tokenizer.convert_tokens_to_ids(mark)] = near + 0.08 * torch.randn_like(near)

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-4)
    for step in range(STEPS):
        for question, tools, answer in lessons(CITIES[step % len(CITIES)]):
            turns = [{"role": "user", "content": question}]
            text = tokenizer.apply_chat_template(
                turns, tools=tools, tokenize=False, add_generation_prompt=True
            )
            prompt, reply = tokenizer.encode(text), tokenizer.encode(answer + "<|im_end|>")
            labels = torch.tensor([[-100] * len(prompt) + reply])
            model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(folder)


if __name__ == "__main__":
    name, target = sys.argv[1], Path(sys.argv[2])
    target.mkdir(parents=True, exist_ok=True)
    files = ["*.json", "model.safetensors", "merges.txt"]
    teach(Path(snapshot_download(name, allow_patterns=files)), target)
