import pytest
from cluster_scenario import Gated
from parts import same_weights
from sealed import run_sealed, why_not_sealable
from studies import linear_model, points

import advms

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    if reason := why_not_sealable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("cluster")
    run_sealed("-m", "cluster_scenario", folder, check=True, timeout=600)
    return folder


def test_a_node_killed_mid_job_changes_no_weight(scenario):
    on_cluster, local = (advms.load_pool(scenario / name, model=Gated) for name in ("cluster", "local"))
    assert len(local.members) == 2 and same_weights(on_cluster, local)


def test_a_folder_that_the_nodes_do_not_share_is_refused(scenario):
    refusal = (scenario / "refusal").read_text()
    assert refusal.startswith("1 ") and "all nodes share" in refusal and "Traceback" not in refusal


def test_a_sweep_that_starts_as_a_node_dies_gives_the_local_records(scenario, finished_sweep):
    assert set() < set(advms.load_results(scenario / "sweep").records) < set(finished_sweep[1].records)


@pytest.mark.parametrize("address", ["local", "", "auto"])
def test_no_address_starts_a_cluster(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray would have started a cluster."))
    with pytest.raises(advms.AdvmsError, match="advms starts none"):
        advms.train(points(), advms.Threat(0.1), model=linear_model, cluster=address)
