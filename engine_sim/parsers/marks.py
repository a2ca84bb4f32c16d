"""Finding a mark in text that arrives in pieces."""


def split_at(text: str, mark: str, finished: bool) -> tuple[str, bool, str]:
    """Return the text before the mark, whether the mark is there, and the rest.

    Without the mark, the rest is any ending that could yet become the mark.
    """
    before, found, after = text.partition(mark)
    if found or finished:
        return before, bool(found), after
    held = next((n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), 0)
    return text[: len(text) - held], False, text[len(text) - held :]
