"""`helm test`: get an answer through the Service, and check that keys, if there are any, are enforced."""

import asyncio
import os
import ssl
import sys

import aiohttp


async def main() -> None:
    options = {}
    if "CERTIFICATE" in os.environ:
        trust = ssl.create_default_context(cadata=os.environ["CERTIFICATE"])
        # Trust the server's own chain, which need not reach a root or have every extension.
        trust.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        options = {"ssl": trust, "server_hostname": os.environ["SERVER_NAME"]}
    key = os.environ.get("API_KEY")
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}

    async with aiohttp.ClientSession(os.environ["URL"]) as session:
        if key is not None:
            async with session.get("/v1/models", **options) as reply:
                if reply.status != 401:
                    sys.exit(f"A request with no key got {reply.status}, not 401. Is the key's Secret empty?")
        # A token id, which works without a tokenizer too.
        request = {"prompt": [1], "max_tokens": 8, "temperature": 0}
        asked = {
            "/v1/completions": request,
            "/v1/embeddings": {"input": [1], "dimensions": 8},
            "/v1/score": {"queries": "Hello", "documents": "Hi"},
        }
        for route, body in asked.items():
            async with session.post(route, json=body, headers=headers, **options) as reply:
                text = await reply.text()
            if reply.status != 400 or '"param": "model"' not in text:  # Or else the model has another task.
                break
        if reply.status != 200:
            sys.exit(f"The request to {route} failed with {reply.status}: {text}")
        print(text)


try:
    asyncio.run(main())
except (aiohttp.ClientError, TimeoutError) as error:
    sys.exit(f"No answer from {os.environ['URL']}: {str(error) or 'timed out'}")
