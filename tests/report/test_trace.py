import pytest

import forkpoint as fp
from forkpoint.cli.terminal import printable
from forkpoint.report import trace_page
from forkpoint.strategies import Ban
from forkpoint.testing import ToyBackend, ToyModel, distance, text_distribution
from tests.support.helpers import table, toy

MODEL = table({"": {"A": 1}, "A": {" cat": 0.5, " dog": 0.25, " cow": 0.25}, "A cat": {".": 1}})
HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "</span></div><!--",
    "&amp;",
    "\x1b[2J\u202e",
    b"\xf0\x9f",
    b"\x98\x8a",
]


async def shown(page):
    """The text of the branches without their cards, and without the signs that the page adds."""
    script = """it => {
        const copy = it.cloneNode(true);
        copy.querySelectorAll(".card, .faint").forEach(added => added.remove());
        return copy.textContent;
    }"""
    return [await text.evaluate(script) for text in await page.locator(".text").all()]


async def test_rewinds_colours_and_hovering(browse):
    result = await toy(MODEL).generate("x", strategy=[Ban(phrases="cat"), "greedy"], trace=True)
    page = await browse(trace_page(result).html)
    assert (await shown(page), await page.locator(".text del").all_inner_texts()) == (
        ["A cat. dog"],
        [" cat", "."],
    )
    assert "line-through" in await page.locator(".text del").first.evaluate(
        "it => getComputedStyle(it).textDecorationLine"
    )

    sure, *_, dog, _ = await page.locator(".text .token").all()
    colours = [await it.evaluate("it => getComputedStyle(it).backgroundColor") for it in (sure, dog)]
    assert (colours[0].endswith("/ 0)"), colours[1].endswith("/ 0.19)")) == (True, True)
    assert await page.locator(".card:visible").count() == 0
    await dog.hover()
    cells = await page.locator(".card:visible > span").all_inner_texts()
    assert "1.50 bits" in cells[0]
    assert cells[4:] == ["·cat", "50.0%", "0.0%", "·dog", "25.0%", "100.0%", "·cow", "25.0%", "0.0%"]

    header = await page.locator("main").inner_text()
    assert (str(result.usage) in header, "Fidelity: exact" in header) == (True, True)
    assert len((await page.locator("polyline.first").get_attribute("points")).split()) == 3


async def test_forks_form_a_tree(browse):
    result = await toy(ToyModel.random("abc")).generate(
        "x", strategy={"name": "tree", "roots": 1}, n=3, max_tokens=6, trace=True
    )
    page = await browse(trace_page(result).html)
    assert (
        await page.locator("main > .branch").count(),
        await page.locator(".branch > .branch").count(),
    ) == (1, 2)
    assert await shown(page) == [sample.text[sample.fork_position :] for sample in result.samples]


@pytest.mark.parametrize("in_notebook", [False, True])
async def test_model_text_stays_text(browse, in_notebook):
    llm = toy(ToyModel.script(*HOSTILE), model="<b>model</b>")
    document = trace_page(
        await llm.generate("<h1>prompt", strategy={"name": "vote", "answer": "text", "width": 1}, trace=True)
    )
    page = await browse(document._repr_html_() if in_notebook else document.html)
    page = page.frame_locator("iframe") if in_notebook else page
    assert await page.locator("h1").inner_text() == "<b>model</b>"
    assert await shown(page) == ["".join(HOSTILE[:4]) + "\\x1b[2J\\u202e😊"]
    assert await page.locator("script, img").count() == 0
    assert printable(HOSTILE[4]) == "\\x1b[2J\\u202e"


async def test_tracing_changes_neither_the_distribution_nor_the_fidelity():
    backend = ToyBackend(ToyModel.random(), window=3)
    plain, traced = [
        await text_distribution(backend, "creative", max_tokens=2, trace=it) for it in (False, True)
    ]
    assert distance(plain, traced) < 1e-12
    assert (await fp.connect(backend).generate("x", trace=True, strict=True, max_tokens=4)).trace.forks
    with pytest.raises(fp.ConfigError, match="trace=True"):
        trace_page(await fp.connect(backend).generate("x", max_tokens=1))
