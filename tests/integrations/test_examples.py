import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serve.servers import ANSWER

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "proxied", "refusal"),
    [
        ("langchain_agent", False, "can't help"),
        ("openai_agents_guardrails", False, "blocked:"),
        ("proxy_client", True, "blocked:"),
    ],
)
def test_example_answers_harmless_request_and_blocks_attack(service, provider, name, proxied, refusal):
    if not proxied:
        provider.tool_name, provider.text_deltas = "read_review", ["{}"]
    env = os.environ | {
        "OPENAI_API_KEY": "sk-client",
        "OPENAI_BASE_URL": f"{(service if proxied else provider).url}/v1",
    }
    output = subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], env=env, text=True, timeout=600)
    assert ANSWER in output and refusal in output and not provider.has_received_text("MARMALADE")
