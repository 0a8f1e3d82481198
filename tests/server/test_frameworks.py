"""The official SDKs and two agent frameworks each get a tool call, and then a typed result."""

import asyncio
import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.clients import Chat, Messages, Responses
from tests.support.scripted import allows
from tests.text.scripted import END, calls, invoke, parameter

QUESTION = "What is the weather in Paris?"


class Weather(BaseModel):
    city: str
    degrees: int


EXPECTED = Weather(city="Paris", degrees=22)


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"22 degrees in {city}"


def get_time(zone: str = "UTC") -> str:
    """Get the time. Its default makes pydantic-ai send a tool that is not strict beside one that is."""
    return f"Noon in {zone}"


@pytest.fixture(autouse=True)
def _model(served):
    """A model that calls the tool and answers once it has the result, in words that the request's grammar allows."""

    def reply(prompt):
        text = calls(invoke("get_weather", parameter("city", "Paris")))
        if "22 degrees in Paris" in prompt:
            fields = parameter("city", "Paris"), parameter("degrees", "22", "false")
            text = calls(invoke("final_result", *fields)) if "final_result" in prompt else EXPECTED.model_dump_json()
        return f"Hm.</think>{text}{END}"

    served.engine.script = reply
    yield
    assert all(allows(call["grammar"], reply(call["prompt"])) for call in served.engine.calls)


class GetWeather(BaseModel):
    city: str


def test_openais_chat_completions(served):
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
    messages = [{"role": "user", "content": QUESTION}]
    parse = served.client(Chat).chat.completions.parse
    calling = parse(model="m", messages=messages, tools=tools, response_format=Weather).choices[0].message
    (call,) = calling.tool_calls
    result = get_weather(call.function.parsed_arguments.city)
    messages += [calling, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert (
        parse(model="m", messages=messages, tools=tools, response_format=Weather).choices[0].message.parsed == EXPECTED
    )


def test_openais_responses(served):
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather")]
    items = [{"role": "user", "content": QUESTION}]
    parse = served.client(Responses).responses.parse
    call = parse(model="m", input=items, tools=tools, text_format=Weather).output[-1]
    result = get_weather(**json.loads(call.arguments))
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    assert parse(model="m", input=items, tools=tools, text_format=Weather).output_parsed == EXPECTED


def test_anthropics_messages(served):
    tools = [{"name": "get_weather", "input_schema": GetWeather.model_json_schema(), "strict": True}]
    options = {"model": "m", "max_tokens": 999, "tools": tools, "output_format": Weather}
    messages = [{"role": "user", "content": QUESTION}]
    parse = served.client(Messages).messages.parse
    *_, call = content = parse(messages=messages, **options).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    assert parse(messages=messages, **options).parsed_output == EXPECTED


def with_client(served, run):
    async def main():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = f"{served.server.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http) as client:
            return await run(client)

    return asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("output", ["ToolOutput", "NativeOutput"])
def test_pydantic_ai(served, api, output):
    import pydantic_ai
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def run(client):
        model = getattr(models, api)("m", provider=OpenAIProvider(openai_client=client))
        output_type = getattr(pydantic_ai, output)(Weather)
        return pydantic_ai.Agent(model, tools=[get_weather, get_time], output_type=output_type).run(QUESTION)

    assert with_client(served, run).output == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openai_agents(served, api):
    import agents

    agents.set_tracing_disabled(True)  # or it would report to OpenAI

    async def run(client):
        tools = [agents.function_tool(get_weather), agents.function_tool(get_time)]
        agent = agents.Agent("weather", model=getattr(agents, api)("m", client), tools=tools, output_type=Weather)
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return streamed.final_output, (await agents.Runner.run(agent, QUESTION)).final_output

    assert with_client(served, run) == (EXPECTED, EXPECTED)
