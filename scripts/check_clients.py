"""Run public clients, unchanged, against a server on the CPU: lm-eval, guidellm, schemathesis and agent frameworks.

They stay out of the project's environment. Give them one that borrows its torch:

    python -m venv /tmp/clients
    echo "$PWD"/.venv/lib/python3.*/site-packages > "$(echo /tmp/clients/lib/python3.*)"/site-packages/project.pth
    /tmp/clients/bin/pip install 'lm-eval[api,hf]' guidellm schemathesis
    /tmp/clients/bin/pip install openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai litellm
    .venv/bin/python scripts/check_clients.py /tmp/clients
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.checkpoints import save_random_checkpoint, smollm2_folder
from tests.coordinator.front.scripted import EOS, TOOLS_TEMPLATE, ids, serving, smollm
from tests.serving import serve

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi"}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": "answer"},
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}
LOG_LIKELIHOOD_TOLERANCE = 1e-3
_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
_NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}
_NO_TELEMETRY |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "PYDANTIC_AI_NO_BANNER": "1"}
# How many loops agent_loops.py runs with each.
FRAMEWORKS = {"openai_agents": 3, "pydantic_ai": 2, "langchain": 3, "litellm": 2}
KEY = "a-key"


@dataclass(frozen=True)
class Setting:
    programs: Path
    scratch: Path
    model: Path
    url: str

    def run(self, program: str, *args: object) -> str:
        env = os.environ | dict.fromkeys(_OFFLINE, "1") | {"HF_HOME": str(self.scratch), "NO_PROXY": "127.0.0.1"}
        env |= _NO_TELEMETRY | {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": KEY}
        command = [self.programs / program, *map(str, args)]
        done = subprocess.run(command, cwd=self.scratch, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stdout[-8000:]}\n{done.stderr[-4000:]}")
        return done.stdout


def lm_eval(setting: Setting) -> str:
    """The same tasks through the server, and through lm-eval's own use of transformers."""

    def answers(kind: str, arguments: str) -> dict[str, list]:
        flags = ("--include_path", ".", "--tasks", ",".join(TASKS), "--batch_size", 4, "--device", "cpu")
        setting.run("lm-eval", "--model", kind, "--model_args", arguments, *flags, "--log_samples", "-o", kind)
        logs = {task: next((setting.scratch / kind).rglob(f"samples_{task}_*.jsonl")) for task in TASKS}
        samples = {task: map(json.loads, log.read_text().splitlines()) for task, log in logs.items()}
        return {task: [each for sample in samples[task] for each in sample["filtered_resps"]] for task in TASKS}

    cities = list(CAPITALS.values())
    rows = [
        {"land": land, "city": city, "cities": cities, "answer": cities.index(city)} for land, city in CAPITALS.items()
    ]
    (setting.scratch / "capitals.json").write_text(json.dumps(rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "capitals.json"}}, "test_split": "test"}
    for name, task in TASKS.items():
        definition = {"task": name, "doc_to_text": "The capital of {{land}} is", **source, **task}
        (setting.scratch / f"{name}.yaml").write_text(json.dumps(definition))
    ours = answers("local-completions", f"model={setting.model},base_url={setting.url}/v1/completions,max_length=256")
    theirs = answers("hf", f"pretrained={setting.model},dtype=float32")
    pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
    error = max(abs(float(own[0]) - float(other[0])) for own, other in pairs)
    assert len(pairs) == len(cities) ** 2 and error < LOG_LIKELIHOOD_TOLERANCE, pairs
    assert all(own[1] == other[1] for own, other in pairs), "they differ on which continuations are greedy"
    assert ours["generate"] == theirs["generate"] and all(ours["generate"]), (ours["generate"], theirs["generate"])
    return f"{len(pairs)} log-likelihoods are within {error:.1e} of transformers, and {len(rows)} texts are the same."


def guidellm(setting: Setting) -> str:
    requests, tokens = 12, 8
    setting.run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={setting.url}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={requests}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={tokens}"),
        *("--output", "kind=json,path=guidellm.json", "--disable-progress"),
    )
    (benchmark,) = json.loads((setting.scratch / "guidellm.json").read_text())["benchmarks"]
    lengths = [request["output_tokens"] for request in benchmark["requests"]["successful"]]
    assert lengths == [tokens] * requests and not benchmark["requests"]["errored"], benchmark["requests"]
    return f"{requests} streamed chats of {tokens} tokens, with no error."


def schemathesis(setting: Setting) -> str:
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    report = setting.run(
        *("schemathesis", "run", f"{setting.url}/openapi.json", "--checks", checks, "--seed", 0, "--no-color"),
        *("--max-time", 90, "--request-timeout", 120, "--generation-database", "none", "--continue-on-failure"),
    )
    return next(line.strip() for line in report.splitlines() if " generated, " in line)


async def agent_loops(framework: str, programs: Path, scratch: Path) -> str:
    """SmolLM2 is too weak to choose a tool, so a real front serves a scripted engine."""
    thought, answer, loops = "<think>I should look.</think>", "It is sleeting.", FRAMEWORKS[framework]
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    async with serving(chat_template=TOOLS_TEMPLATE, api_key=[KEY]) as server:
        server.engine.next_scripts = [[*ids(turn), EOS] for turn in (thought + call, answer)] * loops
        setting = Setting(programs, scratch, smollm2_folder(), server.front.http_url)
        printed = await asyncio.to_thread(setting.run, "python", Path(__file__).with_name("agent_loops.py"), framework)
    prompts = [smollm().text_of(stream.prompt, "prompt") for stream in server.engine.streams[1::2]]
    assert printed.splitlines() == [answer] * loops, printed
    assert len(prompts) == loops and all(call in each and "Sleet in Oslo." in each for each in prompts), prompts
    return f"{loops} tool loops, of which {sum(thought in each for each in prompts)} sent their reasoning back."


def main() -> None:
    clients = {client.__name__: client for client in (lm_eval, guidellm, schemathesis)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path, help="the virtual environment that has the clients")
    parser.add_argument("--only", choices=[*clients, *FRAMEWORKS], nargs="+", default=[*clients, *FRAMEWORKS])
    options = parser.parse_args()
    programs = options.environment.absolute() / "bin"
    for name in options.only:
        flags = ("--dtype", "float32", "--max-model-len", 256, "--chat-template", TOOLS_TEMPLATE)
        with tempfile.TemporaryDirectory() as folder:
            scratch, model = Path(folder), smollm2_folder()
            if name in FRAMEWORKS:
                print(f"{name}: {asyncio.run(agent_loops(name, programs, scratch))}", flush=True)
                continue
            if name == "schemathesis":  # It sends thousands of requests, so it gets a tiny model and short replies.
                model = save_random_checkpoint(scratch / "model", "llama", tokenizer=True)
                flags += ("--override-generation-config", '{"max_new_tokens": 8}')
            with serve(model, *flags) as server:
                outcome = clients[name](Setting(programs, scratch, model, server.http_url))
        print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
