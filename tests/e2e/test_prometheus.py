"""A real Prometheus scrapes a real server over TLS, with a key."""

import json
import re
import ssl
import urllib.parse
import urllib.request
from contextlib import contextmanager

import openai
import psutil
import pytest

from shardline import Client, UnavailableError
from tests.certificates import issue
from tests.checkpoints import save_random_checkpoint
from tests.programs import program
from tests.serving import launch, wait_until

KEY = "scraper-key"


@contextmanager
def prometheus(folder, target: str, authority: str):
    """Yields a function that gives a query's values. The job `keyless` has no key."""
    job = {"scheme": "https", "tls_config": {"ca_file": authority}, "static_configs": [{"targets": [target]}]}
    jobs = [job | {"job_name": "keyed", "authorization": {"credentials": KEY}}, job | {"job_name": "keyless"}]
    config, log = folder / "prometheus.yml", folder / "prometheus.log"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", "--web.listen-address=127.0.0.1:0"]
    with log.open("w") as output:
        process = psutil.Popen([program("prometheus"), *flags], stderr=output)

    def query(expression: str) -> list[float]:
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url, timeout=30) as reply:
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]

    try:
        wait_until(lambda: "ready to receive" in log.read_text() or process.poll() is not None, "Prometheus")
        assert process.poll() is None, log.read_text()
        (port,) = [socket.laddr.port for socket in process.net_connections() if socket.status == "LISTEN"]
        yield query
    finally:
        process.kill()
        process.wait()


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The openai client, of /v1/completions.
@pytest.mark.full
def test_prometheus_counts_the_tokens_that_the_clients_got(tmp_path):
    program("prometheus")
    made, model = issue(tmp_path), save_random_checkpoint(tmp_path / "model", "llama")
    flags = ("--ssl-certfile", made.certfile, "--ssl-keyfile", made.keyfile, "--api-key", "client-key", KEY)
    with launch(
        model, "--skip-tokenizer-init", "--served-model-name", "tiny", "--log-format", "json", *flags
    ) as server:
        ready = r'"Serving tiny at https://(\S+) and grpc://(\S+)"'
        wait_until(lambda: re.search(ready, server.log) or server.process.poll() is not None, "the ready line")
        http_address, grpc_address = re.search(ready, server.log).groups()
        with prometheus(tmp_path, http_address, made.authority) as query:
            counts = []  # Of prompt, generated and cached tokens.
            prompt = list(range(10, 160))
            with Client(grpc_address, api_key="client-key", ca_file=made.authority) as client:
                for length in (1, 20, 33):
                    reply = client.generate(prompt, max_tokens=length, ignore_eos=True)
                    counts.append((len(prompt), len(reply.token_ids), reply.usage.cached_tokens))
            http = openai.DefaultHttpxClient(trust_env=False, verify=ssl.create_default_context(cafile=made.authority))
            with openai.OpenAI(base_url=f"https://{http_address}/v1", api_key=KEY, http_client=http) as client:
                options = {"model": "tiny", "prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
                for length in (7, 40):
                    *chunks, last = client.completions.create(max_tokens=length, **options)
                    generated = sum(len(chunk.choices[0].token_ids) for chunk in chunks)
                    counts.append((len(prompt), generated, last.usage.prompt_tokens_details.cached_tokens))
            prompts, replies, cached = zip(*counts, strict=True)
            assert cached == (0, 128, 128, 0, 128)  # The second key does not see what the first one cached.

            wait_until(lambda: query("sum(vllm:request_success_total)") == [5], "a scrape after the last request", 60)
            for expression, expected in (
                ("shardline_prompt_tokens_total", sum(prompts)),
                ('vllm:prompt_tokens_total{model_name="tiny"}', sum(prompts)),
                ("shardline_generation_tokens_total", sum(replies)),
                ('vllm:generation_tokens_total{model_name="tiny"}', sum(replies)),
                ("vllm:request_generation_tokens_sum", sum(replies)),
                ("vllm:prefix_cache_hits_total", sum(cached)),
                ("ceil(histogram_quantile(1, vllm:request_prompt_tokens_bucket))", 200),
            ):
                assert query(expression) == [expected], expression
            assert wait_until(lambda: query('up{job="keyless"}'), "a scrape with no key", 60) == [0]
        with Client(grpc_address) as client, pytest.raises(UnavailableError):
            client.model_info()  # Without TLS. The failed handshake must not put a line of another format in the log.
        entries = [json.loads(line) for line in server.log.splitlines()]
        assert tuple(entry["completion_tokens"] for entry in entries if "outcome" in entry) == replies
