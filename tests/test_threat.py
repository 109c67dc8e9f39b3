import math

import pytest
import torch
from parts import distance

from advms import AdvmsError, Threat
from advms.region import Region


@pytest.mark.parametrize(
    ("eps", "value", "text"),
    [("8/255", 8 / 255, "8/255"), (" 0.5 / 2 ", 0.25, "0.25"), (0.2, 0.2, "0.2"), ("0", 0, "0")],
)
def test_radius_is_read_and_shown(eps, value, text):
    assert Threat(eps).eps == value
    assert str(Threat(eps)) == f"L-infinity radius {text}"


@pytest.mark.parametrize("eps", [-0.1, math.nan, math.inf, "nan", "1/0", "eight", "0,3", "8/", None])
def test_bad_radius_is_refused(eps):
    with pytest.raises(AdvmsError, match="radius must be"):
        Threat(eps)


def test_radius_in_levels_suggests_the_fraction():
    with pytest.raises(AdvmsError, match="8/255"):
        Threat(8)
    assert Threat(8, bounds=(0, 255)).eps == 8


@pytest.mark.parametrize(
    "options", [{"norm": "l1"}, {"bounds": (1, 0)}, {"bounds": 1}, {"bounds": (0, 2), "eight_bit": True}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(AdvmsError):
        Threat(0.1, **options)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("linf", 2 / 255), ("l2", 0.05), ("l2", 2.0), ("l2", 0)])
def test_projection_always_lands_inside(norm, eps, eight_bit):
    centre = torch.randint(-100, 356, (200, 3, 5, 5)).clamp(0, 255) / 255
    region = Region.around(centre, Threat(eps, norm, eight_bit=eight_bit))
    for x in (region.sample(torch.Generator()), region.project(centre + torch.randn_like(centre))):
        x = region.snap(x)
        assert region.contains(x).all()
        assert distance(x, centre, norm).max() <= eps + 1e-6
        assert x.min() >= 0 and x.max() <= 1
        assert not eight_bit or torch.equal((x * 255).round() / 255, x)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_points_outside_are_seen(norm):
    region = Region.around(torch.tensor([[0.5, 0.0]] * 4), Threat(0.1, norm))
    points = torch.tensor([[0.6, 0.0], [0.6001, 0.0], [0.5, -0.01], [math.nan, 0.0]])
    assert region.contains(points).tolist() == [True, False, False, False]


def test_large_features_stay_within_a_small_radius():
    centre = 1e5 + 1e4 * torch.rand(50, 4)
    region = Region.around(centre, Threat(0.02, bounds=None))
    assert distance(region.project(centre + 1), centre, "linf").max() <= 0.02


def test_l2_projection_spends_the_radius_on_features_that_can_move():
    region = Region.around(torch.tensor([[0.0, 0.5]]), Threat(0.1, "l2"))
    assert torch.allclose(region.project(torch.tensor([[-5.0, 0.7]])), torch.tensor([[0.0, 0.6]]))


@pytest.mark.parametrize("eps", [3, 10])
def test_l2_projection_of_large_images_is_accurate(eps):
    centre = torch.rand(8, 3, 224, 224) * torch.arange(8)[:, None, None, None] / 7
    region = Region.around(centre, Threat(eps, "l2"))
    x = region.project(centre + torch.randn_like(centre).sign())
    assert region.contains(x).all() and distance(x, centre, "l2").max() <= eps * (1 + 1e-5)
