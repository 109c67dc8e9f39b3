import pytest
import torch
from studies import STUDY, linear_model, points

import advms


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVMS_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sample():
    return advms.load_data("fashion-sample")


@pytest.fixture(scope="session")
def finished_sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, advms.sweep(STUDY, folder, data=points(), model=linear_model)
