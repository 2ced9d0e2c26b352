"""Ten turns of a coding agent, as each of the three APIs spells them."""

import json

TURNS = 10
SYSTEM, TASK, REMINDER = "You are a coding agent.", "Fix the failing test.", "The todo list is empty."
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FUNCTIONS = [{"name": name, "description": f"{name} a file.", "parameters": PATH} for name in ("Read", "Edit")]


def steps(turn):
    """Each earlier turn's reasoning, text, calls with their results, and any system message after those."""
    for n in range(turn):
        calls = [(f"call_{n}_{i}", "Read", {"path": f"src/é{n}{i}.py"}, f"x = {n}\ny = {i}") for i in range(1 + n % 2)]
        yield f"Step {n} is next.", "Let me look." * (n % 3 == 0), calls, REMINDER * (n % 4 == 2)


def arguments(values):
    return json.dumps(values, ensure_ascii=False)


def chat(turn):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    for thought, text, calls, reminder in steps(turn):
        made = [{"id": id, "function": {"name": name, "arguments": arguments(given)}} for id, name, given, _ in calls]
        messages.append({"role": "assistant", "reasoning": thought, "content": text, "tool_calls": made})
        messages += [{"role": "tool", "tool_call_id": id, "content": result} for id, *_, result in calls]
        messages += [{"role": "system", "content": reminder}] * bool(reminder)
    return {"messages": messages, "tools": [{"type": "function", "function": f} for f in FUNCTIONS], "max_tokens": 1}


def responses(turn):
    items = [{"role": "user", "content": [{"type": "input_text", "text": TASK}]}]
    for thought, text, calls, reminder in steps(turn):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        items += [{"role": "assistant", "content": [{"type": "output_text", "text": text}]}] * bool(text)
        for id, name, given, _ in calls:
            items.append({"type": "function_call", "call_id": id, "name": name, "arguments": arguments(given)})
        items += [{"type": "function_call_output", "call_id": id, "output": result} for id, *_, result in calls]
        items += [{"role": "system", "content": reminder}] * bool(reminder)
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    return {"instructions": SYSTEM, "input": items, "tools": tools, "max_output_tokens": 1, "store": False}


def messages(turn):
    """As Claude Code does, with a billing block that changes and a cache_control that moves."""
    listed = [{"role": "user", "content": [{"type": "text", "text": TASK}]}]
    for thought, text, calls, reminder in steps(turn):
        said = [{"type": "thinking", "thinking": thought, "signature": "unsigned"}]
        said += [{"type": "text", "text": text}] * bool(text)
        said += [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given, _ in calls]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, *_, result in calls]
        listed += [{"role": "assistant", "content": said}, {"role": "user", "content": results}]
        listed += [{"role": "system", "content": [{"type": "text", "text": reminder}]}] * bool(reminder)
    listed[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)]
    tools = [{"input_schema": PATH, "name": f["name"], "description": f["description"]} for f in FUNCTIONS]
    return {"system": system, "messages": listed, "tools": tools, "max_tokens": 1}


BODIES = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}
