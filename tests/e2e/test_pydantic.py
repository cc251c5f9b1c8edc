"""Pydantic models through the OpenAI client, from a model that recites a valid answer for each."""

import datetime as dt
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pytest
from harness import CPU, Server

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
Field = pydantic.Field


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"]


# Each has the type of a model's one field, and the answer's value.
CASES = {
    "text": (str, 'say "é"\n'),
    "date": (dt.date, "2024-02-29"),
    "datetime": (dt.datetime, "2024-02-29T12:30:00+01:00"),
    "time": (dt.time, "23:59:01"),
    "duration": (dt.timedelta, "P1DT2H30.5S"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "url": (pydantic.HttpUrl, "https://example.org/a?b=1"),
    "address": (ipaddress.IPv4Address, "192.0.2.255"),
    "path": (pathlib.Path, "a/b.txt"),
    "decimal": (decimal.Decimal, "-12.50"),
    "pattern": (Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")], "AB-123"),
    "length": (Annotated[str, Field(min_length=3, max_length=24)], "twenty-four\tcharacters.."),
    "multiple": (Annotated[int, Field(multiple_of=5, ge=0)], 1025),
    "fraction": (Annotated[float, Field(gt=0, le=0.5)], 2.5e-7),
    "enum": (Colour, "grün"),
    "literal": (Literal[1, "one", None], None),
    "optional": (int | None, -7),
    "list": (Annotated[list[float], Field(min_length=1, max_length=200)], [1, 2.5, 1e21]),
    "set": (set[str], ["b", "a"]),
    "tuple": (tuple[str, int], ["a", 1]),
    "dict": (dict[str, list[int]], {"z": [1], "a": []}),
    "keys": (dict[Colour, int], {"grün": 2, "red": 1}),
    "union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"good": True, "kind": "dog"}),
    "tree": (Tree, {"children": [{"children": [], "label": "b"}], "label": "a"}),
}
SCRIPTS = {
    name: json.dumps({"v": value}, indent=[None, 1][i % 2], ensure_ascii=i % 3 == 0)
    for i, (name, (_, value)) in enumerate(CASES.items())
} | {"twice": '{"v": ["a", "a"]}'}


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pydantic")
    pytest.importorskip("reciter").write_reciter(folder / "reciter.gguf", SCRIPTS)
    (folder / "chat.jinja").write_text("{{ messages[-1].content }}")
    with Server(folder / "reciter.gguf", *CPU, "--chat-template", folder / "chat.jinja") as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)

        def ask(script, annotation):
            return client.chat.completions.parse(
                model="any",
                messages=[{"role": "user", "content": f"[[{script}]]"}],
                response_format=pydantic.create_model("Answer", v=(annotation, ...)),
                max_tokens=200,
            ).choices[0]

        yield ask


@pytest.mark.parametrize("name", CASES)
def test_a_valid_answer_is_parsed_unchanged(parse, name):
    annotation, value = CASES[name]
    message = parse(name, annotation).message
    assert message.content == SCRIPTS[name]
    assert message.parsed.v == pydantic.TypeAdapter(annotation).validate_python(value)


def test_what_no_grammar_enforces_is_an_error(parse):
    with pytest.raises(openai.UnprocessableEntityError) as error:
        parse("twice", set[str])
    assert '"uniqueItems" at "/v"' in error.value.body["message"]
