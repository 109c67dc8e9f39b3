import shutil
from base64 import b64decode
from dataclasses import replace
from io import BytesIO

import pytest
import torch
from parts import small_cnn
from PIL import Image

import advms
from advms.report.figures import charts
from advms.report.gallery import gallery
from advms.studies.study import Study

HOSTILE = "<img src=x onerror=document.title='run'></td>&amp;"


@pytest.fixture(scope="module")
def pool_report(sample, tmp_path_factory):
    names = [f"{number}{HOSTILE}" for number in range(10)]
    data, test, threat = (
        advms.Data(sample.train.first(600), class_names=names),
        sample.test.first(16),
        advms.Threat(0.1),
    )
    pool = advms.train(data, advms.Threat(0), 2, model=small_cnn, epochs=1, batch_size=16, learning_rate=0.02)
    results = advms.robustness_curve(pool, test.x, test.y, threat, [0.02, 0.1], effort="quick")
    results += advms.paper_attacks(pool, test.x, test.y, threat, steps=2)
    path = tmp_path_factory.mktemp("report") / "report.html"
    advms.write_report(path, results, pool, test.x, command=f"advms evaluate {HOSTILE}")
    return path, results[1]


def test_reports_open_offline_in_a_browser_wide_and_narrow(pool_report, finished_sweep):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser_path := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("neither chromium nor google-chrome is on PATH")
    (path, result), requested = pool_report, []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser_path).new_page(offline=True)
        page.on("request", lambda request: requested.append(request.url.split(":")[0]))
        for report, sections in (
            (finished_sweep[0] / "report.html", "verdict trade-off curves paper settings"),
            (path, "verdict trade-off curves paper gallery classes settings"),
        ):
            page.goto(report.as_uri())
            assert [section.get_attribute("id") for section in page.locator("section").all()] == sections.split()
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert f"keeps {result.robust_accuracy:.1%} accuracy" in page.inner_text("h1")
        assert all(HOSTILE in page.inner_text(f"#{section}") for section in ("gallery", "classes", "settings"))
        assert page.title() != "run" and page.locator("img[src=x]").count() == 0
    assert set(requested) <= {"file", "data"} and requested.count("file") == 2


def test_the_gallery_shows_the_evidence(sample):
    x, model = sample.test.x[:4], small_cnn().eval()
    result = advms.evaluate(model, x, model(x).argmax(1), advms.Threat(0.3, eight_bit=True), "pgd", steps=5)
    example = gallery(result, x, None)[0]
    for kind, images in (("clean", x), ("adversarial", result.adversarial)):
        shown = Image.open(BytesIO(b64decode(example[kind]["image"].split(",")[1])))
        image = images[example["row"]]
        assert list(shown.tobytes()) == (255 * image).round().flatten().tolist()
        assert example[kind]["answers"] == [(str(int(torch.argmax(model(image[None])))), 1.0)]


def test_the_papers_preset_gives_its_figures_with_the_records_values(finished_sweep):
    audit, targeted = (
        next(r for r in finished_sweep[1].records if getattr(r, kind)) for kind in ("audited", "targeted")
    )
    records = [
        replace(
            targeted if cell.targeted else audit,
            attack=cell.label,
            **{name: getattr(cell, name) for name in ("training_radius", "members", "attack_radius")},
            targeted_success_rate=cell.attack_radius * cell.members if cell.targeted else None,
        )
        for cell in Study.read("paper-cifar10", "reduced", {}).cells
    ]
    figures = {chart.name: chart.figure for chart in charts(records)}
    panels = {name: (len(figure.axes), len(figure.legends[0].texts)) for name, figure in figures.items()}
    assert panels == {
        "trade-off": (3, 3),
        "audit": (1, 4),
        "defences": (6, 3),
        "training-radius": (2, 4),
        "pool-size": (6, 3),
    }
    assert all(axes.get_xlabel() and axes.get_ylabel() for figure in figures.values() for axes in figure.axes)
    axes = figures["pool-size"].axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2/255", "4/255", "6/255", "8/255"]
    assert list(axes.lines[-1].get_ydata()) == pytest.approx([500 * levels / 255 for levels in (2, 4, 6, 8)])


def test_each_figure_is_written_as_png_and_svg(finished_sweep):
    folder = finished_sweep[0] / "figures"
    assert {path.stem for path in folder.glob("*.png")} == {path.stem for path in folder.glob("*.svg")}
    assert Image.open(folder / "trade-off.png").width > 1000
