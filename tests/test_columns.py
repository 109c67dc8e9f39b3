"""Column rules: every attack keeps to them, and the audit finds what linear programming finds."""

import json
import math

import numpy as np
import pytest
import torch
from parts import Wrapped, linear

import advms
from advms import AdvmsError, Pool, PoolInfo, Threat
from advms.columns import TableSchema
from advms.columns.column import Column
from advms.region import Region

TABLE = TableSchema(
    [
        Column("rate", -0.002, 0.003),
        Column("Bytes Sent", 0, 5e6),
        Column("proto", categories=("tcp", "udp", "-")),
        Column("packets", 1, 41, seen_whole=True),
        Column("port", 0, 1000, seen_whole=True),
        Column("age", 100, 200),
        Column("flag", 0, 1, seen_whole=True),
        Column("load", 0, 50),
    ]
).with_rules({"bytes_sent": "grow", "port": "fixed", "age": "shrink, radius=30", "flag": "radius=1", "load": "max=50"})
ROW = {"rate": 0.0012, "Bytes Sent": 4200.5, "proto": "udp", "packets": 3, "port": 80, "age": 100, "flag": 1, "load": 0}


def random_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "rate": round(rng.uniform(-0.002, 0.003), 6),
            "Bytes Sent": round(rng.uniform(0, 5e6)),
            "proto": ("tcp", "udp", "-")[rng.integers(3)],
            "packets": int(rng.integers(1, 42)),
            "port": int(rng.integers(1001)),
            "age": round(rng.uniform(100, 200), 2),
            "flag": int(rng.integers(2)),
            "load": float(np.clip(round(rng.uniform(-10, 60), 1), 0, 50)),
        }
        for _ in range(count)
    ]


def require_allowed(before, after, eps, norm):
    """The rules of TABLE, written out without advms."""
    reaches = {
        "rate": eps * 0.005,
        "Bytes Sent": eps * 5e6,
        "packets": eps * 40,
        "age": 30,
        "flag": 1,
        "load": eps * 50,
    }
    for old, new in zip(before, after, strict=True):
        shares = [abs(new[name] - old[name]) / reach for name, reach in reaches.items()]
        assert (max(shares) if norm == "linf" else math.hypot(*shares)) <= 1 + 1e-4
        assert (new["proto"], new["port"]) == (old["proto"], old["port"])
        assert new["Bytes Sent"] >= old["Bytes Sent"] and new["age"] <= old["age"]
        assert type(new["packets"]) is int and new["packets"] >= 0 and new["flag"] in (0, 1) and 0 <= new["load"] <= 50


def problem(members, rows=48, seed=0, table=TABLE, x=None):
    generator = torch.Generator().manual_seed(seed)
    x = table.encode(random_rows(rows, seed)) if x is None else x
    common = torch.randn(table.width, generator=generator)
    if table is TABLE:
        common[7:9] *= 0.2
    weights = [common * (1 + 0.8 * torch.randn(table.width, generator=generator)) for _ in range(members)]
    nets = [linear(torch.stack([0 * w, w]), [0, -float((x @ w).mean())]) for w in weights]
    return Pool(nets, info=PoolInfo(table=table)), x, (x @ common > (x @ common).mean()).long()


def test_rows_are_encoded_by_name_and_decoded_again():
    sloppy = {" bytes_sent": "4200.5", "PROTO": " udp ", "id": 7} | {k: v for k, v in ROW.items() if k[0] not in "Bp"}
    x = TABLE.encode([ROW, sloppy | {"packets": 3.0, "port": 80}])
    assert torch.equal(x[0], x[1])
    assert x[0].tolist() == pytest.approx([0.64, 0.0008401, 0, 1, 0, 0.05, 0.08, 0, 1, 0])
    rows = random_rows(200)
    assert TABLE.decode(TABLE.encode(rows)) == rows


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"rate": None}, "'rate' in row 1 is empty"),
        ({"rate": math.nan}, "is empty"),
        ({"rate": "inf"}, "not a finite number"),
        ({"rate": 1e300}, "not a finite number"),
        ({"rate": 10**400}, "not a finite number"),
        ({"rate": [1]}, "not a number"),
        ({"rate": {}}, "not a number"),
        ({"proto": "x" * 999}, "unknown category 'x{60}'"),
        ({"load": 51}, "above the column's max"),
        ({"RATE": 0}, "twice"),
    ],
)
def test_a_bad_row_is_named(cells, message):
    with pytest.raises(AdvmsError, match=message):
        TABLE.encode([ROW, ROW | cells])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"prot": "fixed"}, "Did you mean 'proto'"),
        ({"rate": "grows"}, "Did you mean 'grow'"),
        ({"rate": "grow, fixed"}, "contradict"),
        ({"rate": "radius=-1"}, "at least 0"),
        ({"rate": "min=2, max=1"}, "above its max"),
        ({"proto": "grow"}, "stays fixed"),
        ({"port": "categorical"}, "Only a new pool"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(AdvmsError, match=message):
        TABLE.with_rules(rules)


def test_a_table_is_saved_with_its_pool(tmp_path):
    threat = Threat(0.1, table=TABLE)
    assert Threat(**json.loads(json.dumps(threat.to_dict()))) == threat
    assert repr(threat) != repr(Threat(0.1, table=TABLE.with_rules({"rate": "fixed"})))
    advms.save_pool(Pool([linear(torch.ones(2, 10))], info=PoolInfo(threat=threat, table=TABLE)), tmp_path)
    info = advms.load_pool(tmp_path, model=lambda: linear(torch.ones(2, 10))).info
    assert (info.table, info.threat) == (TABLE, threat)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", ["audit", "fgsm", "pgd", "cw-pgd", "apgd", "square", "arc"])
def test_a_plain_threat_keeps_to_the_pools_rules(attack, norm):
    pool, x, y = problem(members=2, rows=24)
    options = {"effort": "quick"} if attack == "audit" else {} if attack == "fgsm" else {"steps": 20}
    result = advms.evaluate(pool, x, y, Threat(0.11, norm), attack, **options)
    require_allowed(random_rows(24), TABLE.decode(result.adversarial), 0.11, norm)
    assert result.robust_accuracy < result.clean_accuracy


def test_members_keep_their_table_outside_the_pool():
    pool, x, y = problem(members=2)
    for model in (pool.members[0], Pool(pool.members[::-1])):
        require_allowed(random_rows(48), TABLE.decode(advms.attack(model, x, y, Threat(0.2), steps=3)), 0.2, "linf")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :8], "10 features"),
        (lambda x: x / 2, "not exactly one category"),
        (lambda x: x, "common bounds"),
    ],
)
def test_inputs_and_bounds_that_do_not_fit_the_table_are_refused(change, message):
    pool, x, y = problem(members=1)
    with pytest.raises(AdvmsError, match=message):
        advms.evaluate(pool, change(x), y, Threat(0.1, bounds=(0, 9) if "bounds" in message else (0, 1)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_snapped_points_are_inside_at_any_scale(norm, seed):
    rng = np.random.default_rng(seed)
    lows, spans = rng.choice([0, -3, 1.7e9], 12), 10.0 ** rng.integers(0, 11, 12)
    columns = [Column(f"c{n}", lows[n], lows[n] + spans[n], seen_whole=n % 2 == 0) for n in range(12)]
    rules = {
        f"c{n}": str(rng.choice(["free", "grow", "shrink", "fixed", "radius=2.5", "radius=1e-3"])) for n in range(12)
    }
    table = TableSchema(columns, scaled=seed > 1).with_rules(rules)
    values = torch.tensor(lows + spans * rng.uniform(-0.2, 1.2, (300, 12)))
    values[:250, ::2] = values[:250, ::2].round()
    for eps in (0, 1e-4, 0.29, 1):
        region = Region.around(table.inputs_of(values), Threat(eps, norm, table=table))
        far = region.project(region.centre + table.inputs_of(values).abs().amax(0) * torch.randn(300, 12))
        assert all(region.contains(region.snap(x)).all() for x in (far, region.sample(torch.Generator())))


def test_the_training_ramp_shrinks_a_columns_own_radius_too():
    region = Region.around(TABLE.encode([ROW]), Threat(0.2, table=TABLE).shrunk(0.5))
    assert TABLE.decode(region.lower) == [ROW | {"rate": pytest.approx(0.0007), "packets": 0, "age": 85}]


def test_rows_that_break_a_rule_are_seen():
    broken = [{"port": 81}, {"proto": "tcp"}, {"Bytes Sent": 4200}, {"packets": 3.5}, {"packets": 8}, {"flag": 2}]
    broken += [{"age": 101}, {"age": 69}, {"load": -1}]
    x = TABLE.encode([ROW | cells for cells in [{"packets": 7, "age": 70, "flag": 0}, *broken]])
    region = Region.around(TABLE.encode([ROW] * len(x)), Threat(0.11, table=TABLE))
    assert region.contains(x).tolist() == [True] + [False] * len(broken)


def least_accuracy(pool, rows, y, eps):
    """Each row's worst case under TABLE's L-infinity rules, as an integer programme in the user's units."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    spans, count = np.array([0.005, 5e6, 40, 100, 1, 50]), len(pool.members)
    units = np.array([0.005, 5e6, 1, 100, 1, 50])
    weights = np.array([net.weight[1, [0, 1, 5, 7, 8, 9]].tolist() for net in pool.members]) / spans * units
    for row, label in zip(rows, y.tolist(), strict=True):
        sign, steps = 1 - 2 * label, math.floor(eps * 40)
        logits = np.array([net(TABLE.encode([row]))[0, 1].item() for net in pool.members])
        lower = [-eps, 0, -min(steps, row["packets"]), -0.3, -row["flag"], -min(eps, row["load"] / 50)]
        upper = [eps, eps, steps, 0, 1 - row["flag"], min(eps, 1 - row["load"] / 50)]
        fooled = LinearConstraint(np.hstack([sign * weights, -20 * np.eye(count)]), -sign * logits - 20 + 1e-4)
        bounds = Bounds(lower + [0] * count, upper + [1] * count)
        best = milp(
            [0] * 6 + [-1] * count, constraints=fooled, integrality=[0, 0, 1, 0, 1, 0] + [1] * count, bounds=bounds
        )
        yield 1 + best.fun / count


@pytest.mark.parametrize(("members", "seed"), [(1, 0), (1, 1), (3, 2), (3, 3)])
def test_the_audit_matches_an_integer_programme(members, seed):
    pool, x, y = problem(members, seed=seed)
    truth = list(least_accuracy(pool, random_rows(48, seed), y, 0.11))
    result = advms.evaluate(pool, x, y, Threat(0.11))
    assert 0.05 < np.mean(truth) < result.clean_accuracy - 0.02
    assert (result.predictions == y[:, None]).double().mean(1).tolist() == pytest.approx(truth, abs=1e-4)


def test_a_model_without_gradients_is_searched_only_where_columns_move():
    pool, x, y = problem(members=1)
    blind = Pool([Wrapped(pool.members[0], before=torch.Tensor.detach)], info=pool.info)
    truth = np.mean(list(least_accuracy(pool, random_rows(48), y, 0.11)))
    assert advms.evaluate(blind, x, y, Threat(0.11), effort="quick").robust_accuracy == pytest.approx(truth, abs=1e-4)


@pytest.mark.parametrize("attack", ["audit", "apgd"])
def test_l2_with_radii_and_one_way_columns_matches_the_closed_form(attack):
    rules = {"a": "radius=40", "b": "grow", "c": "shrink, radius=0.5", "d": "fixed"}
    table = TableSchema([Column(name, -100, 100) for name in "abcde"]).with_rules(rules)
    pool, x, y = problem(1, table=table, x=torch.rand(200, 5))
    slopes = (1 - 2 * y[:, None]) * pool.members[0].weight[1] * torch.tensor([0.2, 0.1, 0.0025, 0, 0.1])
    slopes[:, 1], slopes[:, 2] = slopes[:, 1].clamp_min(0), slopes[:, 2].clamp_max(0)
    truth = (1 - 2 * y) * pool(x)[:, 1] + slopes.norm(dim=1) < 0
    result = advms.evaluate(pool, x, y, Threat(0.1, "l2"), attack)
    assert torch.equal(result.predictions[:, 0] == y, truth) and 0 < result.robust_accuracy < result.clean_accuracy


@pytest.mark.parametrize("flags", [1, 4])
def test_an_l2_radius_on_flags_sets_the_best_few(flags):
    table = TableSchema([Column(f"api {n}", seen_whole=True) for n in range(100)]).with_rules({"api*": "grow"})
    pool, x, y = problem(1, table=table, x=(torch.rand(64, 100) < 0.3).float())
    net, sign = pool.members[0], 1 - 2 * y
    gains = (sign[:, None] * net.weight[1] * (1 - x)).clamp_min(0).topk(flags).values.sum(1)
    truth = sign * net(x)[:, 1] + gains < 0
    result = advms.evaluate(pool, x, y, Threat(math.sqrt(flags), "l2"))
    assert torch.equal(result.predictions[:, 0] == y, truth) and truth.any()
    assert set((result.adversarial - x).unique().tolist()) == {0, 1} and (result.adversarial - x).sum(1).max() == flags
