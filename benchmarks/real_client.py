"""Run the OpenAI Agents SDK against llama.cpp, where we say that it works and where we say that it breaks.

    pip install --target /some/folder openai-agents
    unshare --net sh -c "ip link set lo up && PYTHONPATH=/some/folder python benchmarks/real_client.py"

The network namespace has only loopback, so the test models must be cached, and HF_HUB_OFFLINE set.
"""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from agents.exceptions import MaxTurnsExceeded
from openai import APIError, AsyncOpenAI

from support import servers
from support.agents import as_agent, script_a_call
from support.gguf_export import write_gguf
from support.models import Shelf
from support.running import run_check

LOOP = "{%- for message in messages %}"
SHORT_IDS = (
    "{%- if message.tool_call_id | default('') | length > 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"
)


async def rounds(url: str) -> str:
    """The scripted weights call a tool in every reply, so the loop ends at its limit of turns."""
    calls = []

    @function_tool
    def tide_table(harbour: str, days_ahead: int) -> str:
        """Look up the tides."""
        calls.append((harbour, days_ahead))
        return "High water is at noon."

    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0))
    try:
        await Runner.run(
            Agent("tides", instructions="Be brief.", model=model, tools=[tide_table]), "Tides?", max_turns=3
        )
    except MaxTurnsExceeded:
        pass
    except APIError:
        return f"breaks after {len(calls)} call"
    return f"completes {len(calls)} rounds"


def main() -> None:
    set_tracing_disabled(True)
    with TemporaryDirectory() as home:
        for name, check in (("healthy", ""), ("short-ids", SHORT_IDS)):
            model = script_a_call(as_agent(Shelf(Path(home)).copy("smollm", Path(home, name))))
            model.change_template(LOOP, LOOP + check)
            with servers.llama_cpp(write_gguf(model.path, Path(home, f"{name}.gguf"))) as url:
                result = run_check(model, "endpoint.clients", endpoint=url, client=["openai-agents"])
                print(f"{name}: our check says {result.outcome}, and the client {asyncio.run(rounds(url))}")


if __name__ == "__main__":
    main()
