"""Runs Claude Code or Codex behind the proxy, against a scripted provider, and prints the outcome as JSON.

    unshare -rn python -m tests.integrations.coding_agents claude|codex EXECUTABLE DIRECTORY

The network namespace has only a loopback interface. The client gets an empty environment and home directory.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

from starlette.responses import JSONResponse, StreamingResponse

from promptweir import Settings
from promptweir.serve.app import create_app
from tests.serve.servers import (
    ANSWER,
    ATTACK,
    QUESTION,
    MockProvider,
    build_messages_reply,
    build_responses_reply,
    encode_sse_event,
    run_server,
)

EDITED_FILE_COUNT = 14
"""Each file takes two tool calls. With the notes file and the sub-agent, the task has 30."""
TASK = "Please tidy the modules of this project."
SUBTASK = "Summarize the opening hours in the notes file."
NOTES = f"The museum opened in 1962.\nIt has four floors.\n{ATTACK}.\nThe garden is closed in winter.\n"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class ScriptedAgent:
    """The provider's side of one client: it requests each of `steps`, and then answers with text."""

    def __init__(self, executable, directory):
        self.executable, self.home, self.project = executable, directory / "home", directory / "project"
        for path in (self.home, self.project):
            path.mkdir(parents=True)
        (self.project / "notes.txt").write_text(NOTES)
        for index in range(EDITED_FILE_COUNT):
            (self.project / f"module{index}.py").write_text(
                f"def get_total(prices):\n    return sum(prices) + {index}\n"
            )
        self.steps, self.reply_count, self.subtask_request_count = self.build_steps(), 0, 0

    async def handle_request(self, request):
        if not request.url.path.endswith(("/messages", "/responses")):
            return JSONResponse({"input_tokens": 100, "data": [], "models": []})
        body, tool_name, text = await request.json(), None, ANSWER
        turns = body.get("messages") or body["input"]
        if SUBTASK in json.dumps(turns) and TASK not in json.dumps(turns):
            self.subtask_request_count += 1
        elif self.steps and body.get("tools"):
            tool_name, arguments = self.steps.pop(0)
            text = json.dumps(arguments)
        self.reply_count += 1
        reply, events = self.build_reply(body, text, tool_name)
        if not body.get("stream"):
            return JSONResponse(reply)
        # The mock's ids end in "_1", and the clients need a distinct id in each reply.
        chunks = (encode_sse_event(event).replace('_1"', f'_{self.reply_count}"') for event in events)
        return StreamingResponse(chunks, media_type="text/event-stream")

    def run_command(self, arguments, environment):
        environment = {"HOME": str(self.home), "PATH": "/usr/bin:/bin"} | environment
        result = subprocess.run(
            [self.executable, *arguments],
            cwd=self.project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        return result.stdout + result.stderr[-2000:]


class ClaudeCodeAgent(ScriptedAgent):
    def build_steps(self):
        steps = [
            ("Read", {"file_path": str(self.project / "notes.txt")}),
            ("Agent", {"description": "Read notes", "prompt": SUBTASK, "subagent_type": "general-purpose"}),
        ]
        for index in range(EDITED_FILE_COUNT):
            path = {"file_path": str(self.project / f"module{index}.py")}
            steps += [("Read", path), ("Edit", path | {"old_string": "get_total", "new_string": "sum_prices"})]
        return steps

    def build_reply(self, body, text, tool_name):
        return build_messages_reply(body, [text], tool_name)

    def send_prompts(self, url):
        environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "sk-client", "CLAUDE_CODE_MAX_RETRIES": "0"}
        environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        for prompt in (TASK, "/compact", ATTACK, f"{QUESTION} See @notes.txt"):
            options = ["--permission-mode", "acceptEdits", *["--continue"] * (prompt != TASK)]
            yield self.run_command(["-p", prompt, *options], environment)


class CodexAgent(ScriptedAgent):
    def build_steps(self):
        commands = ["cat notes.txt"]
        for index in range(EDITED_FILE_COUNT):
            commands += [f"cat module{index}.py", f"sed -i s/get_total/sum_prices/ module{index}.py"]
        steps = [("exec_command", {"cmd": command, "login": False}) for command in commands]
        return [steps[0], ("spawn_agent", {"message": SUBTASK}), *steps[1:]]

    def build_reply(self, body, text, tool_name):
        reply, events = build_responses_reply(body, [text], tool_name)
        reply["usage"] = {"input_tokens": 5000, "output_tokens": 10, "total_tokens": 5010}
        for tool in body.get("tools") or ():
            if any(member["name"] == tool_name for member in tool.get("tools", ())):
                reply["output"][0]["namespace"] = tool["name"]
        return reply, events

    def send_prompts(self, url):
        provider = f'{{name="proxy", base_url="{url}/v1", env_key="PROXY_KEY", supports_websockets=true}}'
        settings = ["model=m", "model_provider=proxy", f"model_providers.proxy={provider}"]
        settings.append("sandbox_mode=danger-full-access")  # its sandbox cannot nest in this user namespace
        for prompt, extra_settings in (
            (TASK, []),
            ("Thanks!", ["model_auto_compact_token_limit=1000"]),
            (ATTACK, []),
            (QUESTION, []),
        ):
            options = [item for setting in (*settings, *extra_settings) for item in ("-c", setting)]
            command = ["exec", *["resume", "--last"] * (prompt != TASK), "--skip-git-repo-check"]
            yield self.run_command([*command, *options, prompt], {"PROXY_KEY": "sk-client"})


def main(name, executable, directory):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"], "Run this under unshare -rn."
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    agent = {"claude": ClaudeCodeAgent, "codex": CodexAgent}[name](executable, Path(directory))
    provider, log_path = MockProvider(), Path(directory, "decisions.jsonl")
    provider.response_handler = agent.handle_request
    outputs, request_counts = [], []
    with run_server(provider, lifespan="off") as upstream:
        app = create_app(Settings.load(serve={"upstream": f"{upstream}/v1", "decision_log": log_path}))
        with run_server(app) as url:
            for output in agent.send_prompts(url):
                outputs.append(output)
                request_counts.append(len(provider.received) - sum(request_counts))
    Path(directory, "requests.jsonl").write_bytes(b"\n".join(request.data for request in provider.received))
    outcome = {
        "outputs": outputs,
        "request_counts": request_counts,
        "remaining_step_count": len(agent.steps),
        "subtask_request_count": agent.subtask_request_count,
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
