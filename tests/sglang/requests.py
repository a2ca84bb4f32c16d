"""What the tests ask of the taught model."""

from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}, "unit": {"type": "string"}}}
ANSWER = question(CHAT, "Tell me about Lima.", 80, model="smol") | USAGE
CALL = question(CHAT, "What is the weather in Lima?", 80, model="smol") | USAGE
CALL["tools"] = [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}]
COUNTING = question(COMPLETIONS, "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,", 60, model="smol") | USAGE
