import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

chaos = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "chaos.py")))


@pytest.mark.parametrize(
    ("gap", "disturbed", "excused"),
    [(5e-5, [1, 3, 30], True), (2e-4, [1, 3, 30], False), (5e-5, [1, 3, 31], False), (0, [1, 2], False)],
    ids=["tie", "too far apart", "wrong after the tie", "cut short"],
)
async def test_only_a_real_tie_is_excused(gap, disturbed, excused):
    async def ask(request):
        bias = request.options["logit_bias"]
        return chaos.Reply([1, 2, 20] if gap + bias.get(2, 0) > bias.get(3, 0) else [1, 3, 30])

    request = chaos.Request("prompt", {}, over_http=False)
    assert await chaos.is_tie(ask, request, chaos.Reply([1, 2, 20]), chaos.Reply(disturbed)) == excused
