"""Chat templates, byte for byte against Jinja2 set up as Transformers sets it up."""

import itertools
import json
from datetime import datetime
from pathlib import Path

import pytest
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

DATA = Path(__file__).resolve().parents[2] / "data/templates"


class Generation(Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def raise_exception(message):
    raise TemplateError(message)


def to_json(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
)
JINJA.filters |= {"tojson": to_json, "from_json": json.loads}
JINJA.globals |= {
    "raise_exception": raise_exception,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}


def expected(source, cases):
    """The text of each case, or None where Jinja2 fails."""
    try:
        template = JINJA.from_string(source)
    except TemplateError:
        return [None] * len(cases)

    def render(variables):
        try:
            return template.render({"tools": None, "documents": None} | variables)
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
            return None

    return [render(variables) for variables in cases]


def differences(probe, source, cases):
    answers = probe([{"template": source, "variables": variables} for variables in cases])
    pairs = zip(answers, expected(source, cases), strict=True)
    return [(answer, text) for answer, text in pairs if answer.get("text") != text]


def conversations(bos_token="<s>", eos_token="</s>"):
    def say(role, content, **more):
        return {"role": role, "content": content} | more

    def round_trip(encode):
        arguments = {"city": 'Zürich "<&>"', "days": 2, "units": ["C"], "exact": True, "near": None}
        function = {"name": "weather", "arguments": encode(arguments)}
        ids = ["call00001", "call00002"]
        calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
        results = [say("tool", '{"high": 21.5}', tool_call_id=id_, name="weather") for id_ in ids]
        return [
            [question, say("assistant", "", tool_calls=calls[:1]), results[0]],
            [question, say("assistant", None, tool_calls=calls[:1]), results[0], answer, question],
            [system, question, answer | {"tool_calls": calls}, *results],
        ]

    system = say("system", " Be brief.\n")
    question = say("user", "Wie ist das Wetter? 天气 ☔")
    answer = say("assistant", "Mild.", reasoning_content="\nLook it up.\n")
    histories = [
        [question],
        [system, question, answer, question],
        [question, say("assistant", "<think>\nHm.\n</think>\n\nMild."), question, answer],
        [say("user", [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])],
        [question, system],
        *round_trip(dict),
        *round_trip(json.dumps),
    ]
    properties = {
        "city": {"type": "string", "description": "Its name, as in 'São Paulo'"},
        "days": {"type": "integer", "description": "How many", "minimum": 0.5, "default": 1},
        "units": {"type": "array", "description": "", "items": {"type": "string", "enum": ["C"]}},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "Gets a <forecast>.", "parameters": parameters}
    tools = [{}, {"tools": [{"type": "function", "function": function}]}]
    switches = [
        {"add_generation_prompt": True},
        {"add_generation_prompt": True, "enable_thinking": False},
        {"add_generation_prompt": False, "enable_thinking": True, "thinking": True},
    ]
    return [
        {"messages": messages, "bos_token": bos_token, "eos_token": eos_token} | tool | switch
        for messages, tool, switch in itertools.product(histories, tools, switches)
    ]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_the_language(probe):
    variables = {
        "s": "Héllo wörld",
        "l": [3, 1, 2],
        "d": {"b": 1.0, "a": ["é", None, {"c": True}]},
        "people": [{"name": "A", "age": 40, "pet": "cat"}, {"name": "B", "age": 7}],
    }
    lines = (DATA / "snippets.txt").read_text().splitlines()
    sources = [line.replace("⏎", "\n").replace("␍", "\r") for line in lines if line[:1] not in "#"]
    assert len(sources) > 80
    found = {source: differences(probe, source, [variables]) for source in sources}
    assert {source: pairs for source, pairs in found.items() if pairs} == {}


def test_a_template_with_tools_and_reasoning(probe):
    source = (DATA / "tagged_tools.jinja").read_text()
    assert expected(source, conversations()).count(None) == 6  # Those with a late system message.
    assert differences(probe, source, conversations()) == []


def test_published_models(probe, published_folder):
    config = json.loads((published_folder / "tokenizer_config.json").read_text())
    cases = conversations(config["bos_token"], config["eos_token"])
    answers = probe([{"variables": variables} for variables in cases], published_folder)
    assert [answer.get("text") for answer in answers] == expected(config["chat_template"], cases)


def test_public_templates(probe, public_cases):
    paths = sorted(public_cases.glob("templates/*.jinja"))
    assert paths
    found = {path.name: differences(probe, path.read_text(), conversations()) for path in paths}
    assert {name: pairs[0] for name, pairs in found.items() if pairs} == {}
