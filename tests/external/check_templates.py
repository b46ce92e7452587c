"""Compares `infer template` with jinja2, set up as Hugging Face does.

    python check_templates.py build/infer TEMPLATE...   whole conversations, byte for byte
    python check_templates.py                           the outputs in fixtures/jinja.json

The environment is a plain one: the sandbox refuses Kimi's templates, which change a list.
"""

import copy
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

Json = dict[str, Any]

ODD = "naïve «ß» 你好 🙂 \"q\" 'a' \\ <b>&\t\x7f\u00a0\u2028 {{ x }} <|im_end|>"
PROPERTIES = {
    "path": {"type": "string", "description": f" {ODD} "},
    "Mode": {"type": "string", "enum": ["r", "é"], "default": "r", "nullable": True},
    "Язык": {"type": ["string", "null"], "default": None},
    "аргумент": {"type": "number", "minimum": -1.5e-7, "maximum": 1e22, "default": 2.0},
    "flag": {"type": "boolean", "default": False},
    "tags": {"type": "array", "items": {"type": "string"}},
    "anything": {"type": "array"},
    "mixed": {"type": "array", "items": {"type": ["integer", "string"], "minLength": 1}},
    "either": {"oneOf": [{"type": "string", "description": "a name"}, {"type": "integer"}]},
    "edits": {
        "type": "array",
        "items": {
            "type": "object",
            "properties": {"old": {"type": "string"}, "at": {"type": "integer"}},
            "required": ["old"],
        },
    },
    "options": {"type": "object", "properties": {"deep": {"type": "boolean"}}, "required": []},
}
FUNCTIONS = [
    {
        "name": "edit",
        "description": f"Edits a file.\n{ODD}",
        "parameters": {"type": "object", "properties": PROPERTIES, "required": ["path", "flag"]},
    },
    {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {
    "path": f"a\n{ODD}\n",
    "flag": True,
    "Zero": None,
    "аргумент": 0.1,
    "big": 10**30,
    "edits": [{"old": "é", "at": -3}, {}],
    "options": {"deep": False, "list": [[], 1.0]},
}
KWARGS: list[Json] = [
    {},
    {"enable_thinking": False, "reasoning_effort": "low", "model_identity": "You are Ünal."},
    {"enable_thinking": True, "clear_thinking": False, "builtin_tools": ["browser", "python"]},
]


def say(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def call(number: int, name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


def conversations() -> Iterator[tuple[str, list[Json], list[Json] | None]]:
    system, user = say("system", f" Be brief. {ODD}\n"), say("user", f"\u3000Hi {ODD} \n")
    thought = {"reasoning_content": f"\nHmm. {ODD}\n", "thinking": f"Hmm. {ODD}"}
    one = say("assistant", "", tool_calls=[call(1, "edit", ARGUMENTS)], **thought)
    two = say("assistant", "Both.", tool_calls=[call(2, "now", {}), call(3, "edit", ARGUMENTS)])
    results = [say("tool", f"{n} {ODD}\n", tool_call_id=f"call_{n}") for n in (1, 2, 3)]
    answer = say("assistant", f" Done {ODD}\n", **thought)
    inline = say("assistant", "<think>\nSo…\n</think>\n\nYes.")
    picture = say("user", [{"type": "image"}, {"type": "text", "text": ODD}])
    yield "one message", [user], None
    yield "system text", [system, user], None
    yield "reasoning", [system, user, answer, user, inline, user], None
    yield "a last reply", [user, inline, user, answer], None
    yield "tools", [user], TOOLS
    yield "a call", [system, user, one], TOOLS
    yield "a result", [system, user, one, results[0]], TOOLS
    yield "a loop", [system, user, one, results[0], two, *results[1:], answer, user], TOOLS
    yield "a result with no call", [user, results[0]], TOOLS
    yield "late system text", [say("developer", "Obey."), user, answer, system, user], None
    yield "a picture", [picture], None


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.cache
def parse(source: str) -> Any:
    extensions = ["jinja2.ext.loopcontrols"]
    env = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    env.filters["tojson"] = tojson
    env.globals["raise_exception"] = raise_exception
    env.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # Hugging Face's generation block only marks the text within it.
    source = re.sub(r"({%-? *)generation\b", r"\1if true", source)
    return env.from_string(re.sub(r"({%-? *)endgeneration\b", r"\1endif", source))


def render(source: str, variables: Json) -> str:
    return parse(source).render(copy.deepcopy(variables))


def expected_prompt(path: Path, request: Json) -> bytes | None:
    """None if the template refuses the request."""
    variables = {"eos_token": "", "documents": None} | request | request["chat_template_kwargs"]
    try:
        return render(path.read_text(encoding="utf-8"), variables).encode()
    except (jinja2.TemplateError, TypeError):
        return None


def check_template(infer: str, path: Path) -> bool:
    n_rendered = n_refused = n_wrong = 0
    for name, messages, tools in conversations():
        for number, kwargs in enumerate(KWARGS):
            request = {
                "messages": messages,
                "tools": tools,
                "add_generation_prompt": messages[-1]["role"] != "assistant" or number == 0,
                "chat_template_kwargs": {"bos_token": "<bos>"} | kwargs,
            }
            expected = expected_prompt(path, request)
            body = json.dumps(request, ensure_ascii=number == 1).encode()
            command = [infer, "template", "--chat-template-file", str(path)]
            run = subprocess.run(command, input=body, capture_output=True)
            actual = run.stdout if run.returncode == 0 else None
            # The second try is for a date that changed in between.
            is_same = actual == expected or actual == expected_prompt(path, request)
            if not is_same or run.returncode not in (0, 1):
                n_wrong += 1
                print(f"{name}, {kwargs}: {run.stderr!r}\n{expected!r}\n{actual!r}")
            n_rendered += expected is not None
            n_refused += expected is None
    print(f"{path.name}: {n_rendered} prompts and {n_refused} refusals, {n_wrong} wrong")
    return n_wrong == 0 and n_rendered > n_refused


def check_fixture() -> bool:
    fixture = json.loads((Path(__file__).parent.parent / "fixtures/jinja.json").read_bytes())
    wrong = [case for case in fixture["cases"] if render(case[0], fixture["variables"]) != case[1]]
    print(f"{len(fixture['cases'])} cases; wrong: {wrong}")
    return not wrong


if __name__ == "__main__":
    outcomes = [check_template(sys.argv[1], Path(name)) for name in sys.argv[2:]]
    sys.exit(not all(outcomes or [check_fixture()]))
