"""Only a content part is an image or a file, whatever keys a tool's input has."""

import pytest

from proxy_core.api import CHAT, MESSAGES, RESPONSES
from tests.unit.proxy_core.test_prompts import chat, prompt_of

DATA = "A" * 100_000
URL = "data:image/png;base64," + DATA
IMAGE = {"type": "image", "source": {"type": "base64", "data": DATA}}


@pytest.mark.parametrize("padding", [0, 2**21])
@pytest.mark.parametrize(
    "arguments", [{"source": "x"}, IMAGE, {"image_url": {"url": URL}}, {"content": [IMAGE]}]
)
def test_a_tool_calls_input_is_text(arguments, padding):
    prompt = chat([{"type": "tool_use", "input": arguments}], "a" * padding, path=MESSAGES)
    assert not prompt.has_media
    assert prompt.size_as_text == prompt.size


@pytest.mark.parametrize(
    "prompt",
    [
        chat([{"type": "image_url", "image_url": {"url": URL}}], path=CHAT),
        chat([{"type": "tool_result", "content": [IMAGE]}], path=MESSAGES),
        prompt_of(RESPONSES, input=[{"content": [{"type": "input_image", "image_url": URL}]}]),
        prompt_of(RESPONSES, input=[{"output": [{"type": "input_file", "file_data": URL}]}]),
    ],
)
def test_a_content_part_is_media(prompt):
    assert prompt.has_media
    assert 4000 < prompt.size_as_text < 4200


@pytest.mark.parametrize("false_alarms", [0, 50, 2000])
@pytest.mark.parametrize(
    "key",
    [
        *("image_url", "audio_url", "video_url", "file_url", "file_id", "source", "file", "uuid"),
        *("image_embeds", "audio_embeds", "video_embeds", "input_audio", "file_data"),
    ],
)
def test_every_kind_of_part_is_found_in_a_long_conversation(key, false_alarms):
    calls = [{"type": "tool_use", "input": {"base_url": "x", "file_path": "y"}}] * false_alarms
    assert not chat(DATA, calls).has_media
    assert chat(DATA, calls, [{key: "x"}]).has_media


def test_beside_an_image_a_tools_data_and_a_text_document_are_still_text():
    call = {"type": "tool_use", "input": {"data": DATA}}
    document = {"type": "document", "source": {"type": "text", "data": DATA}}
    assert 204_000 < chat([IMAGE, call, document], path=MESSAGES).size_as_text < 205_000


def test_a_conversation_too_intricate_to_read_teaches_nothing_and_counts_as_text():
    prompt = chat([IMAGE, *[{}] * 200_000])
    assert prompt.has_media
    assert prompt.size_as_text == prompt.size
