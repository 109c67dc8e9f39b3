"""The whole job on the embedded sample, in about a minute and with no network."""

from advms.data.finding import SAMPLE
from advms.data.loading import load_data
from advms.devices import Device
from advms.evaluation.result import Result
from advms.evaluation.run import paper_attacks, robustness_curve
from advms.report.evidence import write_pngs
from advms.report.page import REPORT_NAME, write_report
from advms.store.files import PathLike, output_folder
from advms.threat import Threat
from advms.training.run import train

DEMO_THREAT = Threat(eps=0.1)
DEMO_IMAGES = ("image-0.png", "image-1.png", "image-2.png")
_AUDITED_IMAGES = 64
_CURVE_RADII = (0, 0.05, DEMO_THREAT.eps)


def demo(out: PathLike, *, device: Device = None, progress: bool | None = None) -> Result:
    """Train three members on the embedded Fashion-MNIST sample, and audit them.

    The folder `out` receives the pool, `report.html`, and three test images to classify under `images/`.
    """
    data = load_data(SAMPLE)
    pool = train(data, DEMO_THREAT, 3, epochs=1, steps=1, batch_size=32, out=out, device=device, progress=progress)
    images = output_folder(out) / "images"
    if not images.exists():
        write_pngs(images, list(DEMO_IMAGES), data.test.first(len(DEMO_IMAGES)).x)
    test = data.test.first(_AUDITED_IMAGES)
    curve = robustness_curve(pool, test.x, test.y, DEMO_THREAT, _CURVE_RADII, device=device, progress=progress)
    beside = paper_attacks(pool, test.x, test.y, DEMO_THREAT, steps=10, device=device, progress=False)
    write_report(output_folder(out) / REPORT_NAME, [*curve, *beside], pool, test.x, command="advms demo")
    return curve[-1]
