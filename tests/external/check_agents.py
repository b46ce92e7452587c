"""Real agents against a scripted hybrid model, in a network that check_agents.sh makes."""

import asyncio
import json
import os
import socket
import struct
import subprocess
import tempfile
import zlib
from pathlib import Path

from scripted import call, check_only_news_is_read, say, scripted_server
from serving import TEMPLATE, run

AGENT_TEMPLATE = os.environ.get("AGENT_TEMPLATE", TEMPLATE)  # any in Qwen's XML


def write_png(path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(b"\0\xff\0\0"), b"IEND")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


def run_agent(name, program, arguments, replies, work):
    """Runs the command that the server gives for the agent, with a new home and no variables."""
    with (
        scripted_server(replies, "--api-key", "k", template=AGENT_TEMPLATE) as server,
        tempfile.TemporaryDirectory() as home,
    ):
        with server.open(f"/setup/{name}", headers={"x-api-key": "k"}) as response:
            command = response.read().decode()
        path = f"{Path(program).parent}:/usr/bin:/bin"
        result = subprocess.run(
            ["sh", "-c", command, "sh", *arguments],
            env={"HOME": home, "PATH": path, "INFER_API_KEY": "k"},
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
        check_only_news_is_read(server, len(replies))
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_codex():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_png(work / "logo.png")
        plan = [{"step": "Count to seven", "status": "in_progress"}]
        counting = [call("exec_command", cmd=f"echo {n} >>count.txt") for n in range(1, 8)]
        replies = [call("update_plan", plan=plan), *counting[:4]]
        replies += [call("view_image", path=str(work / "logo.png")), *counting[4:]]
        replies += [call("exec_command", cmd="wc -l <count.txt"), say("There are seven lines.")]
        arguments = ["exec", "--json", "--skip-git-repo-check", "-s", "workspace-write", "Count."]
        events = run_agent("codex", os.environ["CODEX"], arguments, replies, work)
        assert (work / "count.txt").read_text().split() == list("1234567")
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert any(item.get("aggregated_output", "").strip() == "7" for item in items), items
    assert any(item.get("text") == "There are seven lines." for item in items), items
    assert events[-1]["type"] == "turn.completed" and events[-1]["usage"]["cached_input_tokens"]


def test_claude_code():
    import claude_agent_sdk

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        logo, book, notes = (str(work / name) for name in ("logo.png", "a.ipynb", "notes.txt"))
        write_png(Path(logo))
        cell = {"id": "c", "cell_type": "code", "source": "1", "metadata": {}, "outputs": []}
        notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        Path(book).write_text(json.dumps(notebook))
        replies = [
            call("Write", file_path=notes, content="red"),
            call("Read", file_path=logo),
            call("Read", file_path=notes),
            call("Edit", file_path=notes, old_string="red", new_string="a red dot"),
            call("Read", file_path=book),
            call("ToolSearch", query="select:NotebookEdit", max_results=1),
            call("NotebookEdit", notebook_path=book, cell_id="c", new_source="2 + 2"),
            call("Read", file_path=str(work / "missing.txt")),
            call("Bash", command="cat notes.txt", description="Show the notes"),
            call("Bash", command="ls", description="List the files"),
            say("The logo is described."),
        ]
        program = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
        arguments = ["-p", "Describe the logo.", "--permission-mode", "acceptEdits"]
        arguments += ["--output-format", "stream-json", "--verbose"]
        events = run_agent("claude", program, arguments, replies, work)
        assert Path(notes).read_text() == "a red dot" and "2 + 2" in Path(book).read_text()
    results = json.dumps([event["message"] for event in events if event["type"] == "user"])
    assert '"type": "image"' in results and '"type": "tool_reference"' in results, results
    assert results.count('"is_error": true') == 1, results
    assert events[-1]["result"] == "The logo is described."
    assert events[-1]["modelUsage"]["local"]["contextWindow"] == 100000


def point_libraries_at(server):
    os.environ.update(OPENAI_BASE_URL=server.url + "/v1", OPENAI_API_KEY="none")
    os.environ.update(ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY="none")


def forecast_type():
    import pydantic

    class Forecast(pydantic.BaseModel):
        code: str = pydantic.Field(pattern=r"^[A-Z]{3}$")
        celsius: int = pydantic.Field(ge=-90, le=60)

    return Forecast


def test_openai_agents():
    import agents

    asked = []

    @agents.function_tool
    def temperature(city: str) -> int:
        """Gives the temperature in a city."""
        asked.append(city)
        return 17

    async def stream(agent):
        result = agents.Runner.run_streamed(agent, "How warm is Oslo?")
        async for _ in result.stream_events():
            pass
        return result

    replies = [call("temperature", city="Oslo"), say('{"code": "OSL", "celsius": 17}')]
    with scripted_server(replies, template=AGENT_TEMPLATE) as server:
        point_libraries_at(server)
        agent = agents.Agent(name="Weather", tools=[temperature], output_type=forecast_type())

        async def both():
            return [await agents.Runner.run(agent, "How warm is Oslo?"), await stream(agent)]

        for result in asyncio.run(both()):
            assert result.final_output.model_dump() == {"code": "OSL", "celsius": 17}
        assert asked == ["Oslo", "Oslo"] and "/v1/responses" in server.log()


def test_pydantic_ai():
    import pydantic_ai

    asked = []

    def temperature(city: str) -> int:
        """Gives the temperature in a city."""
        asked.append(city)
        return 17

    async def both(agent):
        async with agent.run_stream("How warm is Oslo?") as streamed:
            output = await streamed.get_output()
        return [output, (await agent.run("How warm is Oslo?")).output]

    replies = [call("temperature", city="Oslo"), call("final_result", code="OSL", celsius=17)]
    with scripted_server(replies, template=AGENT_TEMPLATE) as server:
        point_libraries_at(server)
        for provider in ("openai", "openai-chat", "anthropic"):
            agent = pydantic_ai.Agent(
                f"{provider}:local", tools=[temperature], output_type=forecast_type()
            )
            for output in asyncio.run(both(agent)):
                assert output.model_dump() == {"code": "OSL", "celsius": 17}, provider
        assert asked == ["Oslo"] * 6
        assert all(route in server.log() for route in ("/responses", "/completions", "/messages"))


assert [name for _, name in socket.if_nameindex()] == ["lo"], "run check_agents.sh"
run(globals())
