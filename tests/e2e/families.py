"""One tool, and what each family of models writes to call it twice."""

import json

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Gives a forecast."}
OPENAI_TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [TOOL | {"input_schema": SCHEMA}]
GRPC_TOOLS = [TOOL | {"parameters": json.dumps(SCHEMA)}]

ARGUMENTS = [{"city": "Zürich ☔", "days": 2}, {"city": "1770", "days": 10}]
REASONING, PROSE, ANSWER = "Two towns: 两个.", "I will look.", "It is 21 °C."

THOUGHT = f"{REASONING}\n</think>\n\n"
JSON_CALLS = "".join(
    f"\n<tool_call>\n{json.dumps({'name': 'weather', 'arguments': a})}\n</tool_call>"
    for a in ARGUMENTS
)
XML_CALLS = "".join(
    f"\n<tool_call>\n<function=weather>\n<parameter=city>\n{a['city']}\n</parameter>\n"
    f"<parameter=days>\n{a['days']}\n</parameter>\n</function>\n</tool_call>"
    for a in ARGUMENTS
)
INVOKES = "".join(
    '<｜DSML｜invoke name="weather">\n'
    f'<｜DSML｜parameter name="city" string="true">{a["city"]}</｜DSML｜parameter>\n'
    f'<｜DSML｜parameter name="days" string="false">{a["days"]}</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n"
    for a in ARGUMENTS
)
SPACED_INVOKES = INVOKES.replace("｜DSML｜", "｜DSML｜ ")
GLM_CALLS = "".join(
    f"<tool_call>weather<arg_key>city</arg_key><arg_value>{a['city']}</arg_value>"
    f"<arg_key>days</arg_key><arg_value>{a['days']}</arg_value></tool_call>"
    for a in ARGUMENTS
)
LLAMA_CALLS = "; ".join(json.dumps({"name": "weather", "parameters": a}) for a in ARGUMENTS)

SCRIPTS = {
    "qwen3": f"<think>\n{THOUGHT}{PROSE}{JSON_CALLS}",
    "qwen3-coder": f"{PROSE}\n{XML_CALLS}",
    "qwen3.5": f"{THOUGHT}{PROSE}\n{XML_CALLS}",
    "llama3": f"{PROSE} {LLAMA_CALLS}",
    "deepseek-v4": f"{THOUGHT}{PROSE}\n\n<｜DSML｜tool_calls>\n{INVOKES}</｜DSML｜tool_calls>",
    "deepseek-v4.1": f"{THOUGHT}{PROSE}\n\n<｜DSML｜ calls>\n{SPACED_INVOKES}</｜DSML｜ calls>",
    "glm": f"{THOUGHT}{PROSE}{GLM_CALLS}",
    "unclosed": f"<think>\n{REASONING}{JSON_CALLS}",
    "broken": '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>',
    "list": f"{THOUGHT}[7, 8]",
    "answer": f"</think>\n\n{ANSWER}",
}

# The files of the families' own templates, in the templates/ of YOKE_PUBLIC_CASES.
PUBLISHED = {
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3-coder": "Qwen3-Coder",
    "qwen3.5": "Qwen3.5-4B",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4",
    "deepseek-v4.1": "deepseek-ai-DeepSeek-V4.1-Flash",
    "glm": "GLM-4.7-Flash",
}
# The replies of these are in test_harmony.py and test_gemma.py.
TEMPLATES = PUBLISHED | {"harmony": "openai-gpt-oss-120b", "gemma": "google-gemma-4-31B-it"}


def reasoning_of(family):
    return REASONING if REASONING in SCRIPTS[family] else ""


def say(role, content, **more):
    return {"role": role, "content": content} | more


def cue(script):
    """A conversation that the reciting model answers with that script."""
    return [say("user", f"[[{script}]]")]
