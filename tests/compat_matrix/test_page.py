import pytest
from dlbridge.compat_matrix import page
from dlbridge.compat_matrix.report import Cell, Key, Outcome, Report
from selenium.webdriver.support.select import Select

from . import browser

MARKUP = "</script><b id='bold'>x</b> & <!-- /*data*/"
SHARED, ABSENT = Outcome("shared"), Outcome("not run", "no device")
CELLS = {
    Key("arrays", "numpy", "torch", "float32", "cpu"): Cell(SHARED, SHARED),
    Key("arrays", "numpy", "torch", "reversed", "cpu"): Cell(
        Outcome("crashed", MARKUP), Outcome("copied", "no negative strides")
    ),
    Key("arrays", "jax", "numpy", "int8", "cpu"): Cell(SHARED, SHARED),
    Key("gradients", "torch", "jax", "first-order", "cpu"): Cell(Outcome("refused"), SHARED),
    Key("arrays", "cupy", "torch", "int8", "cuda"): Cell(ABSENT, ABSENT),
}


@pytest.fixture(scope="module")
def chromium():
    if not (browser.CHROMIUM and browser.DRIVER):
        pytest.skip("needs chromium and chromedriver on the PATH")
    with browser.start() as driver:
        yield driver


@pytest.fixture
def find(chromium, tmp_path):
    report = Report("Python", dict.fromkeys(("numpy", "torch", "jax", "cupy"), "1.0"), CELLS)
    (tmp_path / "page.html").write_text(page.html(report), encoding="utf-8")
    chromium.get((tmp_path / "page.html").as_uri())
    yield lambda selector: chromium.find_elements("css selector", selector)
    assert chromium.get_log("browser") == []


def test_a_click_leads_to_the_message_and_the_script(find):
    native, ours = find(".map button[data-consumer=torch]")
    assert (native.text.split(), ours.text.split()) == (["=", "X"], ["=", "c"])  # without colour
    assert native.location["y"] == ours.location["y"]
    native.click()
    find("#cases tbody button")[1].click()
    assert [element.text for element in find(".message")] == [MARKUP, "no negative strides"]
    assert not find("#bold")
    assert "y = torch.from_dlpack(x)" in find("pre")[0].text
    assert "y = dl.to(x, 'torch')" in find("pre")[1].text


@pytest.mark.parametrize(
    ("name", "choice", "tiles"),
    [
        ("producer", "jax", ["jax → numpy: 1 shared"]),
        ("case", "layout", ["numpy → torch: 1 crashed"]),
        ("verdict", "copied", ["numpy → torch: 1 crashed"]),
        ("section", "gradients", ["torch → jax: 1 refused"]),
        ("device", "cuda", ["cupy → torch: 1 not run"]),
        ("verdict", "faults of dlbridge", []),
    ],
)
def test_filters(find, name, choice, tiles):
    Select(find(f"[name={name}]")[0]).select_by_value(choice)
    assert [tile.get_attribute("title") for tile in find("[data-way=native]")] == tiles


def test_light_and_dark(find):
    before = find("body")[0].value_of_css_property("background-color")
    find("#theme")[0].click()
    assert find("body")[0].value_of_css_property("background-color") != before
