"""Routes on the cards that were not timed, and planning for one card on another."""

import dataclasses

import pytest
from support import chosen, dense_problem, matmul_on, spec

import jax_gemm
from jax_gemm.__main__ import main
from jax_gemm.families import FAMILIES
from jax_gemm.model.cards import CARDS
from jax_gemm.model.device import TARGETS, Device
from jax_gemm.model.region import Region
from jax_gemm.routing.candidates import candidates
from jax_gemm.routing.choice import choose
from jax_gemm.routing.request import Request
from jax_gemm.runtime import discovery, recipe

H100 = Device("NVIDIA H100 80GB HBM3", 90, 114, 227 * 1024)
HIGHEST = dataclasses.replace(dense_problem("float32", 4096, 4096, 4096), highest=True)


def named(name, capability, multiprocessors=None):
    like = TARGETS[f"sm_{capability}"]
    count = multiprocessors or like.multiprocessors
    return dataclasses.replace(like, name=name, multiprocessors=count)


def default_for(problem, device):
    return choose(Region.alone(problem), device, Request(None)).name


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, "A100 80GB"),
        ("NVIDIA A100-PCIE-40GB MIG 3g.20gb", 80, "A100 40GB"),
        ("NVIDIA A10", 86, "A10"),
        ("NVIDIA A10G", 86, "A10G"),
        ("NVIDIA RTX A4000", 86, None),
        ("NVIDIA GeForce RTX 3080 Ti", 86, None),
        ("Orin", 87, "Orin"),
        ("NVIDIA L4", 89, "L4"),
        ("NVIDIA L40S", 89, "L40S"),
        ("NVIDIA GeForce RTX 4090", 89, "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 89, None),
        ("NVIDIA GH200 480GB", 90, "H200"),
        ("NVIDIA H20-3e", 90, "H20"),
        ("NVIDIA GB200", 100, "B200"),
        ("NVIDIA GeForce RTX 5090", 120, "RTX 5090"),
    ],
)
def test_a_card_is_known_by_the_drivers_name(name, capability, expected):
    card = named(name, capability).listed_card
    assert (card and card.name) == expected


def test_a_slice_of_a_card_has_its_share_of_the_rates():
    half, whole = (named("NVIDIA A100-SXM4-80GB", 80, count).card for count in (54, 108))
    assert (2 * half.half, 2 * half.bandwidth) == (whole.half, whole.bandwidth)


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, "split"),
        ("NVIDIA GeForce RTX 3090", 86, "xla"),
        ("NVIDIA GeForce RTX 4090", 89, "xla"),
        ("NVIDIA GeForce RTX 5090", 120, "xla"),
        ("a card of the future", 89, "xla"),
    ],
)
def test_float32_at_highest_goes_by_the_cards_rates(name, capability, expected):
    assert default_for(HIGHEST, named(name, capability)) == expected


@pytest.mark.parametrize("card", [x for x in CARDS if x.capability != 90], ids=lambda x: x.name)
def test_on_each_card_bytes_leave_xla_and_aligned_floats_stay(card):
    device = named(f"NVIDIA {card.name}", card.capability, card.multiprocessors)
    assert device.listed_card == card
    assert default_for(dense_problem("int8", 4096, 4096, 4096), device) in ("mma", "cublas")
    for dtype in ("bfloat16", "float32"):
        assert default_for(dense_problem(dtype, 4096, 4096, 4096), device) == "xla"


@pytest.mark.parametrize(
    "card", [x for x in CARDS if not x.has_float64_units], ids=lambda x: x.name
)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_where_float64_is_slow_residues_are_the_usual_route(card, dtype):
    device = named(f"NVIDIA {card.name}", card.capability, card.multiprocessors)
    for side in (1536, 2000, 4096, 5001):
        assert default_for(dense_problem(dtype, side, side, side), device) == "residue"
    assert default_for(dense_problem(dtype, 64, 64, 64), device) != "residue"


@pytest.mark.parametrize(("name", "doubt"), [("NVIDIA A100-SXM4-40GB", 2), ("unheard of", 3)])
def test_a_win_must_survive_a_slower_kernel(name, doubt):
    _, *ours = candidates(Region.alone(HIGHEST), HIGHEST, named(name, 80))
    assert ours and all(doubt < x.cautious_seconds / x.seconds < doubt + 1 for x in ours)


def test_on_hopper_mma_runs_only_when_named(target):
    problem, x = dense_problem("bfloat16", 512, 512, 512), spec("bfloat16", 512, 512)
    assert "mma" not in [x.name for x in candidates(Region.alone(problem), problem, H100)]
    assert chosen(matmul_on("mma"), x, x) == ["mma"]


@pytest.mark.parametrize(
    ("architecture", "dtype", "precision", "cause"),
    [
        ("sm_86", "float64", None, "sm_86 has no fast float64 tensor cores"),
        ("sm_80", "float32", "highest", "it multiplies float32 as TF32"),
        ("sm_80", "complex64", None, "not complex64"),
    ],
)
def test_what_mma_refuses(target, architecture, dtype, precision, cause):
    target(architecture)
    x = spec(dtype, 512, 512)
    with pytest.raises(ValueError, match=cause):
        jax_gemm.explain(matmul_on("mma", precision=precision))(x, x)


@pytest.mark.parametrize(
    ("architecture", "rates", "route"),
    [
        ("sm_90", "measured", "split"),
        ("sm_80", "estimated from the published rates of the A100", "split"),
        ("sm_86", "estimated from the published rates of the RTX 3090", "xla"),
        ("sm_121", "estimated from the rates of the RTX 5090, as a careful guess", "xla"),
    ],
)
def test_info_gives_the_routes_and_their_evidence(capsys, target, architecture, rates, route):
    target(architecture)
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"rates    {rates}" in output and f"float32 4096^3 at highest: {route}" in output


@pytest.fixture
def stand_in(monkeypatch):
    def planned(name, present=H100):
        monkeypatch.setattr(discovery, "local_gpus", lambda: [present])
        monkeypatch.setenv("JAX_GEMM_STAND_IN", name)
        return discovery.find_gpu()

    return planned


@pytest.mark.parametrize("name", [x for x in FAMILIES if x not in ("hopper", "host")])
def test_a_stand_in_runs_the_other_cards_plan_on_its_own_multiprocessors(stand_in, name):
    device, family = stand_in("sm_86"), FAMILIES[name]
    problem = dense_problem("float32" if name == "split" else "float16", 40, 40, 40, 9999)
    if name == "cublas":  # which then launches its helper
        problem = dense_problem("int8", 64, 64, 64)
    ours = family.best_plan(problem, device)
    real = family.best_plan(problem, named("sm_86", 86, H100.multiprocessors))
    assert {x.architecture for x in recipe.kernels_of(ours.call)} == {"sm_90"}
    assert repr(ours) == repr(real).replace("sm_86", "sm_90").replace("ity=86", "ity=90")


@pytest.mark.parametrize(
    ("name", "present", "cause"),
    [
        ("sm_75", H100, "JAX_GEMM_STAND_IN is 'sm_75', but must be one of"),
        ("sm_90", named("NVIDIA B200", 100), "whose instructions NVIDIA B200 lacks"),
        ("sm_80", named("NVIDIA L4", 89), "whose shared memory NVIDIA L4 lacks"),
    ],
)
def test_a_gpu_that_cannot_stand_in_says_why(stand_in, name, present, cause):
    with pytest.raises(ValueError, match=cause):
        stand_in(name, present)
