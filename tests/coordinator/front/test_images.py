"""Images through a real front, up to what it gives the engine."""

import base64
import io
import json
import shutil
import zlib
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image, ImageOps

from shardline import AsyncClient
from shardline.coordinator.front import limits
from shardline.coordinator.front.chat_prompt import read_chat_prompt
from shardline.coordinator.front.helper import Helper
from shardline.coordinator.front.images.frames import cut_frames, decode
from shardline.coordinator.front.images.sources import read_file
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.front.text.template import load_chat_template
from shardline.coordinator.preflight import check_model
from shardline.errors import ConfigError, InvalidRequestError
from shardline.models.families import load_model_spec, with_tower
from tests.checkpoints import edit_tensors
from tests.coordinator.front.scripted import ScriptedEngine, Server, listening, settings
from tests.images import chat, data_url, file_of, picture, processor_of, reference_inputs, save_image_model

CAT, DOG = picture(61, 37, 1), picture(20, 45, 2)
CONFIGS = Path(__file__).parents[4] / "shared" / "configs"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(family="qwen3_vl"):
        if family not in made:
            save_image_model(made.setdefault(family, tmp_path_factory.mktemp(family)), family)
        return made[family]

    return folder


@pytest.fixture(autouse=True)
def no_early_helper(monkeypatch):
    monkeypatch.setattr(Helper, "start", lambda self: None)


def load(folder, **flags):
    given = settings(**flags)
    return ServedModel.load(folder, with_tower(load_model_spec(folder, {}), folder, given), given)


@asynccontextmanager
async def serving(folder, **flags):
    async with listening(settings(**flags)) as front:
        front.service.start(load(folder, **flags), engine := ScriptedEngine())
        engine.script = [60, 2]
        async with (server := Server(front, engine)).session() as server.http:
            yield server


async def ask(server, *parts, **fields):
    """The status, and the error's message if there is one."""
    response = await server.http.post("/v1/chat/completions", json={"messages": chat(*parts), **fields})
    return response.status, (await response.json()).get("error", {}).get("message", "")


def at(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


def sent(server):
    return server.engine.streams[-1].prompt, server.engine.streams[-1].images


async def test_every_api_sends_the_same_prompt_and_pixels(folders):
    expected = reference_inputs(processor_of("qwen3_vl"), "Is", CAT, DOG, "a cat?")["input_ids"][0].tolist()
    messages, (cat, dog) = chat("Is", CAT, DOG, "a cat?"), (data_url(CAT), file_of(DOG))
    async with serving(folders()) as server:
        async with server.openai_client() as client, AsyncClient(server.front.grpc_address) as sdk:
            await client.chat.completions.create(model="smol", messages=messages)
            texts = [{"type": "input_text", "text": text} for text in ("Is", "a cat?")]
            images = [{"type": "input_image", "image_url": data_url(image)} for image in (CAT, DOG)]
            first = await client.responses.create(
                model="smol", input=[{"role": "user", "content": [texts[0], *images, texts[1]]}]
            )
            await sdk.chat(chat("Is", at(cat), {"type": "image", "image": dog}, "a cat?"))
            sources = [{"type": "url", "url": cat}, {"type": "base64", "data": base64.b64encode(dog).decode()}]
            blocks = chat("Is", *({"type": "image", "source": source} for source in sources), "a cat?")
            assert (await server.http.post("/v1/messages", json={"messages": blocks, "max_tokens": 5})).status == 200
            images = sent(server)[1]
            assert [(each.prompt, each.images) for each in server.engine.streams] == [(expected, images)] * 4
            assert [len(image.pixels) for image in images] == [40 * 64 * 3, 48 * 16 * 3]

            await client.responses.create(model="smol", input="Sure?", previous_response_id=first.id)
            assert sent(server)[1] == images
            assert list(await sdk.tokenize(messages)) == expected
        assert (await (await server.http.post("/tokenize", json={"messages": messages})).json())["tokens"] == expected
        counted = await server.http.post("/v1/messages/count_tokens", json={"messages": blocks})
        assert await counted.json() == {"input_tokens": len(expected)}


@pytest.mark.full
async def test_a_heavy_body_and_several_choices(folders, caplog):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8))
    caplog.set_level("INFO")
    async with serving(folders(), enable_log_requests=True) as server:
        assert len(data_url(noise)) > 256 * 1024 and await ask(server, noise, "Hi", n=2) == (200, "")
        assert [len(stream.images[0].pixels) for stream in server.engine.streams] == [48 * 64 * 3] * 2
    assert "[image]\\nHi" in caplog.text


async def test_images_in_tools_results(folders):
    block = {"type": "image", "source": {"type": "url", "url": data_url(CAT)}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]}
    call = {"type": "function_call", "call_id": "a", "name": "look"}
    output = {"type": "function_call_output", "call_id": "a"}
    output["output"] = [{"type": "input_image", "image_url": data_url(CAT)}]
    async with serving(folders()) as server:
        await server.http.post("/v1/messages", json={"messages": [*chat("Look"), use, result], "max_tokens": 5})
        await server.http.post("/v1/responses", json={"input": [*chat("Look"), call, output]})
        first, second = server.engine.streams
        assert (first.prompt, first.images) == (second.prompt, second.images) and len(first.images) == 1


async def test_text_that_spells_an_image_token_stays_text(folders):
    async with serving(folders()) as server:
        assert await ask(server, "<|image_pad|><|vision_start|>", CAT) == (200, "")
        prompt, (image,) = sent(server)
        assert (prompt.count(6), prompt.count(8)) == (image.tokens, 1)
        assert "lone surrogate" in (await ask(server, "\ud8020\ud803", CAT))[1]


def png_claiming(width, height):
    content = bytearray(file_of(picture(4, 4)))
    content[16:24] = width.to_bytes(4) + height.to_bytes(4)
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    return bytes(content)


async def test_bad_images_are_refused_by_cause(folders):
    async with serving(folders(), limit_mm_per_prompt={"image": 13, "video": 0}) as server:
        for parts, words in [
            ([CAT, b"text"], "Image 2 in 'messages' is not a PNG, JPEG, WebP or GIF"),
            ([file_of(CAT, "TIFF")], "is not a PNG"),
            ([file_of(CAT, "JPEG")[:-200]], "damaged or cut short"),
            ([png_claiming(9000, 9000)], "over 67108864 pixels"),
            ([png_claiming(10**5, 10**5)], "over 67108864 pixels"),
            ([png_claiming(2 * 10**7, 1)], "a side of 20000000 pixels; the limit is 65536"),
            ([png_claiming(1, 65537)], "a side of 65537"),
            ([picture(402, 2)], "at most 200 times"),
            ([at("data:image/png;base64,A")], "not valid base64"),
            ([at("data:image/png,é")], "not base64"),
            ([at("cat.png")], "Send it as a data: URL"),
            ([at(folders().as_uri())], "--allowed-local-media-path"),
            ([CAT] * 14, "has 14 images; the limit is 13"),
            ([CAT] * 13, "images alone have at least 520 tokens"),
            ([{"type": "video_url"}], "'video_url'; it must be 'text' or 'image_url': video, audio"),
            ([{"type": "input_audio"}], "'input_audio'"),
        ]:
            status, message = await ask(server, *parts)
            assert status == 400 and words in message, message
        assert "'mm_processor_kwargs'" in (await ask(server, CAT, mm_processor_kwargs={"max_pixels": 9}))[1]
        assert "'user' or 'tool'" in (await ask(server, messages=[chat(CAT)[0] | {"role": "system"}]))[1]
        assert not server.engine.streams
    async with serving(folders(), language_model_only=True) as server:
        assert "reads only text" in (await ask(server, CAT))[1] and await ask(server, "Hi") == (200, "")


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_base64_may_be_wrapped_url_safe_or_badly_padded(encode):
    text = encode(content := bytes(range(256))).decode()
    for data in (text, text.replace("\n", "\r\n"), text.rstrip("=\n"), f"{text}=="):
        assert read_file(f"data:image/png;base64,{data}", [], None) == content


async def test_files_come_only_from_the_allowed_folder(folders, tmp_path):
    (allowed := tmp_path / "images").mkdir()
    for path in (allowed / "a cat.png", tmp_path / "images-2.png"):
        CAT.save(path)
    (allowed / "link.png").symlink_to(tmp_path / "images-2.png")
    async with serving(folders(), allowed_local_media_path=str(allowed)) as server:
        assert await ask(server, at((allowed / "a cat.png").as_uri())) == (200, "")
        for name in ("/link.png", "/../images-2.png", "/%2e%2e/images-2.png", "-2.png", "/none.png", "", "/%00"):
            status, message = await ask(server, at(allowed.as_uri() + name))
            assert status == 400 and "not a readable file under" in message
    with pytest.raises(ConfigError, match="not a folder"):
        load(folders(), allowed_local_media_path=str(tmp_path / "none"))


async def test_urls_come_only_from_allowed_hosts(folders, monkeypatch):
    """The test's own server has two names, of which one is allowed."""
    asked = []

    async def answer(request):
        asked.append(request.url.host)
        targets = {"/moved": "/cat", "/loop": "/loop", "/away": request.url.with_host("localhost").with_path("/cat")}
        if request.path in targets:
            raise web.HTTPFound(targets[request.path])
        return web.Response(status=404 if request.path == "/none" else 200, body=file_of(CAT))

    (app := web.Application()).router.add_get("/{name}", answer)
    async with TestServer(app) as host:
        async with serving(folders()) as server:
            assert "--allowed-media-domains" in (await ask(server, at(host.make_url("/cat"))))[1] and not asked
        async with serving(folders(), allowed_media_domains=["127.0.0.1"]) as server:
            assert await ask(server, at(host.make_url("/moved"))) == (200, "")
            counted = await server.http.post("/tokenize", json={"messages": chat(at(host.make_url("/cat")))})
            assert (await counted.json())["tokens"] == sent(server)[0]
            for path, words in [("/away", "from 'localhost'"), ("/loop", "redirects over"), ("/none", "answered 404")]:
                status, message = await ask(server, at(host.make_url(path)))
                assert status == 400 and words in message
            monkeypatch.setattr(limits, "MAX_IMAGE_FILE_BYTES", 100)
            assert "over 100 bytes" in (await ask(server, at(host.make_url("/cat"))))[1]
            monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0)
            assert "took over 0 s" in (await ask(server, at(host.make_url("/cat"))))[1]
    assert set(asked) == {"127.0.0.1"}


def rotated(format):
    (exif := Image.Exif())[0x0112] = 6
    return file_of(CAT, format, exif=exif)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_tags_spoil_no_image(format):
    orientation, resolution_as_text = "0112 0003 00000001 00060000", "011a 0002 00000003 61620000"
    tags = bytes.fromhex(f"4d4d002a 00000008 0002 {orientation} {resolution_as_text} 00000000")
    assert decode(file_of(CAT, format, exif=b"Exif\0\0" + tags)).tobytes() == decode(rotated(format)).tobytes()
    assert decode(file_of(CAT, format, exif=b"Exif\0\0garbage")).size == CAT.size


def test_formats_and_modes_read_as_in_transformers():
    files = [rotated("JPEG"), rotated("PNG"), rotated("WEBP"), file_of(picture(30, 20, mode="CMYK"), "JPEG")]
    files += [file_of(picture(30, 20, mode=mode)) for mode in ("RGBA", "LA", "L", "1", "P")]
    files += [file_of(picture(30, 20, mode="RGBA"), "WEBP"), file_of(CAT.convert("P"), "GIF", transparency=3)]
    files += [file_of(CAT.convert("L").convert("I;16")), file_of(CAT, transparency=CAT.getpixel((0, 0)))]
    plain = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), False)
    for content in files:
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        expected = processor_of("gemma3").image_processor(upright, **plain)["pixel_values"][0]
        assert np.array_equal(np.asarray(decode(content)).transpose(2, 0, 1), expected)
    assert decode(files[0]).size == (37, 61)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 20}}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"size": {"shortest_edge": 1000, "longest_edge": 5000}}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_any_size_is_resized_as_in_transformers(folders, family, options):
    tower = load(folders(family), mm_processor_kwargs=options).spec.tower
    processor, rng = processor_of(family).image_processor, np.random.default_rng(0)
    for width, height in [(1, 1), (390, 2), (2, 390), (64, 48), *rng.integers(4, 200, (12, 2)).tolist()]:
        image = picture(width, height)
        tiling, frames = cut_frames(image, tower)
        expected = processor([image], do_rescale=False, do_normalize=False, return_tensors="np", **options)
        values = expected["pixel_values"].astype(float)
        repeats = 2 if family == "qwen3_vl" else 1
        assert values.sum() == repeats * sum(sum(frame) for frame in frames), (width, height)
        if family == "qwen3_vl":
            assert (4 * expected["image_grid_thw"][0, 1:]).tolist() == list(tiling.frame)


@pytest.mark.parametrize(("size", "most"), [((603, 515), 10**6), ((600, 515), 10**6), ((701, 900), 360_000)])
def test_resizing_in_strips_changes_no_pixel(folders, monkeypatch, size, most):
    monkeypatch.setattr("shardline.coordinator.front.images.frames._STRIPS", 8)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    tiling, (frame,) = cut_frames(image, load(folders(), mm_processor_kwargs={"max_pixels": most}).spec.tower)
    assert min(tiling.frame) >= 512 and frame == image.resize(tiling.frame[::-1], Image.BICUBIC).tobytes()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"mm_processor_kwargs": {"max_soft_tokens": 70}}, "this model takes do_pan_and_scan"),
        ({"mm_processor_kwargs": {"do_pan_and_scan": True}}, "only False is supported"),
        ({"max_num_batched_tokens": 15}, "Use at least 16"),
        ({"limit_mm_per_prompt": {"images": 1}}, "--limit-mm-per-prompt"),
    ],
)
def test_bad_flags(folders, flags, words):
    with pytest.raises(ConfigError, match=words):
        load(folders("gemma3"), **flags)


@pytest.mark.parametrize("cause", ["vision_tower", "multi_modal_projector", "do_pan_and_scan"])
def test_a_tower_that_cannot_run_leaves_the_text_model(folders, tmp_path, caplog, cause):
    given = settings(model=str(folder := shutil.copytree(folders("gemma3"), tmp_path / "model")))
    assert check_model(given)[1].tower
    if cause == "do_pan_and_scan":
        config = json.loads((path := folder / "processor_config.json").read_text())
        path.write_text(json.dumps({"image_processor": config["image_processor"] | {cause: True}}))
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in [*tensors] if cause in name])
    spec = check_model(given)[1]
    assert spec.tower is None and f"'{cause}'" in caplog.text
    assert ServedModel.load(folder, spec, given).settings_for_workers(given).language_model_only


def test_templates_that_take_only_parts_or_no_images(folders):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}{# image #}"
    model = load(folders(), chat_template=template)
    assert model.text_of(model.token_ids(read_chat_prompt({"messages": chat("Hi")}), 512), "") == "Hi"
    with pytest.raises(InvalidRequestError, match=r"does not write one <\|image_pad\|> for each image"):
        model.token_ids(read_chat_prompt({"messages": chat("Hi", CAT)}), 512)


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the released configs")
@pytest.mark.parametrize(
    ("name", "tokens", "token"),
    [
        ("Qwen3-VL-8B-Instruct", 2040, "<|image_pad|>"),
        ("Qwen3-VL-30B-A3B", 2040, "<|image_pad|>"),
        ("Qwen3.5-9B", 2040, "<|image_pad|>"),
        ("gemma-3-27b-it", 256, "<start_of_image>"),
        ("gemma-4-31B-it", 264, "<|image|>"),
    ],
)
def test_released_configs_and_templates(name, tokens, token):
    tower = with_tower(load_model_spec(CONFIGS / name, {}), CONFIGS / name, settings()).tower
    assert np.prod(tower.grid(tower.tiling(1080, 1920).frame)) == tokens
    template = load_chat_template(CONFIGS / name, None, {"bos_token": ""}, [token])
    template.image_token = token
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    results = [chat(name, CAT)[0] | {"role": "tool", "tool_call_id": name} for name in "ab"]
    messages = [*chat(CAT, "Look"), {"role": "assistant", "tool_calls": calls}, *results]
    assert list(template.render(read_chat_prompt({"messages": messages}).messages, {}).images) == [0, 1, 2]
