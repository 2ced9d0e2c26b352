"""A tool loop in each agent framework, for check_clients.py, which runs this in the clients' environment.

The server and its key are in OPENAI_BASE_URL and OPENAI_API_KEY. Each loop's answer is printed as a line.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator

MODEL, QUESTION = "smol", "What is the weather in Oslo?"


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Sleet in {city}."


async def openai_agents() -> AsyncIterator[str]:
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    for model in (MODEL, OpenAIResponsesModel(MODEL, AsyncOpenAI())):  # A bare name may not hold a slash.
        agent = Agent(name="a", instructions="Be brief.", model=model, tools=[function_tool(weather)])
        yield (await Runner.run(agent, QUESTION)).final_output
    streamed = Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
    async for _ in streamed.stream_events():
        pass
    yield streamed.final_output


async def pydantic_ai() -> AsyncIterator[str]:
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}", instructions="Be brief.", tools=[weather])
    yield (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as streamed:
        yield await streamed.get_output()


async def langchain() -> AsyncIterator[str]:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    for options in ({}, {"use_responses_api": True}, {"use_responses_api": True, "streaming": True}):
        agent = create_agent(ChatOpenAI(model=MODEL, **options), [weather])
        yield (await agent.ainvoke({"messages": [QUESTION]}))["messages"][-1].text


async def litellm() -> AsyncIterator[str]:
    from litellm import aresponses

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "name": "weather", "parameters": parameters}]
    for stream in (False, True):
        items, earlier = [{"role": "user", "content": QUESTION}], None
        while items:
            reply = await aresponses(
                input=items, model=f"openai/{MODEL}", tools=tools, stream=stream, previous_response_id=earlier
            )
            if stream:
                reply = [event async for event in reply][-1].response
            calls, earlier = [item for item in reply.output if item.type == "function_call"], reply.id
            results = {call.call_id: weather(**json.loads(call.arguments)) for call in calls}
            items = [{"type": "function_call_output", "call_id": key, "output": text} for key, text in results.items()]
        yield reply.output_text


async def main(framework: str) -> None:
    async for answer in {each.__name__: each for each in (openai_agents, pydantic_ai, langchain, litellm)}[framework]():
        print(answer)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
