"""Finding a request's log line by the id that its client was given."""

from tests.support.waiting import until


class Line(dict):
    """The fields of the line in JSON. `text` is the line as text."""

    def __init__(self, record):
        super().__init__(record.fields)
        self.text = record.getMessage()

    def why(self, decision):
        """The reasons for one kind of decision, which the text must have too."""
        whys = [one["why"] for one in self.get("decisions", ()) if one["decision"] == decision]
        assert all(f" {decision}={why!r}" in self.text for why in whys)
        return whys

    def has(self, **expected):
        assert {name: self.get(name) for name in expected} == expected, self.text
        for name in expected.keys() - {"status", "via", "estimated"}:
            mark = "~" if name in self.get("estimated", ()) else ""
            assert (f" {name}={mark}{expected[name]} " in self.text) == (expected[name] is not None)


async def lines_of(caplog, request_id, count):
    def found():
        fields = ((record, getattr(record, "fields", {})) for record in caplog.records)
        lines = [r for r, f in fields if f.get("request_id") == request_id and "status" in f]
        return len(lines) >= count and [Line(record) for record in lines]

    return await until(found)


async def line_of(caplog, answer):
    """`answer` is a reply, or its id."""
    request_id = answer if isinstance(answer, str) else answer.headers["x-request-id"]
    [line] = await lines_of(caplog, request_id, 1)
    assert f" id={request_id} " in line.text
    return line
