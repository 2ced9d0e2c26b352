"""Time the check of grammars: ordinary ones at two sizes, and ones that must be refused."""

import argparse
import asyncio
import time
from pathlib import Path
from typing import Any

from shardline.config.settings import Settings
from shardline.coordinator.front.grammar.builder import GrammarSource
from shardline.coordinator.front.grammar.pool import GrammarPool
from shardline.coordinator.front.parsing.parser import ReplyForm
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.front.text.reply_options import ChoiceFormat, JsonFormat, OutputFormat, RegexFormat
from shardline.errors import InvalidRequestError
from shardline.models.families import load_model_spec


def record(count: int, required: bool) -> JsonFormat:
    properties: dict[str, Any] = {f"p{i}": {"type": "string"} for i in range(count)}
    return JsonFormat({"type": "object", "properties": properties, "required": [*properties] if required else []}, "")


def formats() -> dict[str, OutputFormat]:
    return {
        "start-up": record(1, True),
        **{f"{n} required properties": record(n, True) for n in (10, 500, 5000)},
        **{f"{n} optional properties": record(n, False) for n in (45, 450, 2000, 5000)},
        **{f"{n} choices": ChoiceFormat(tuple(f"choice {i}" for i in range(n)), "") for n in (1000, 10_000)},
        **{f"{n} quantifiers": RegexFormat("a?b" * n, "") for n in (200, 2000, 100_000)},
        "const of 40,000 keys": JsonFormat({"const": {f"k{i}": 1 for i in range(40_000)}}, ""),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A checkpoint's folder. Its weights are not read.")
    folder = parser.parse_args().folder
    model = ServedModel.load(folder, load_model_spec(folder, {}), Settings(model=str(folder)))
    assert model.dialect is not None
    pool = GrammarPool(model.dialect.grammars)
    for name, output_format in formats().items():
        started = time.perf_counter()
        try:
            _, use = await pool.check(GrammarSource.of(ReplyForm(), output_format), 0)
            outcome = f"{use.seconds:.3f} s of CPU, {use.size_bytes >> 20} MiB"
        except InvalidRequestError as error:
            outcome = str(error)
        print(f"{name:26} {time.perf_counter() - started:6.3f} s  {outcome}")
    pool.close()


if __name__ == "__main__":
    asyncio.run(main())
