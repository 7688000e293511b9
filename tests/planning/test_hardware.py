import pytest

from kithara_lite.errors import UserError
from kithara_lite.planning.gpus import CARDS, card_named, parse_gpus
from kithara_lite.planning.hardware import CHIPS, chip_for_device_kind, parse_slice, slices_of


@pytest.mark.parametrize(
    ("text", "topology", "chips", "hosts", "machine_type"),
    [
        ("v5litepod-1", "1x1", 1, 1, "ct5lp-hightpu-1t"),
        ("v5e:2x2", "2x2", 4, 1, "ct5lp-hightpu-4t"),
        ("v5e-16", "4x4", 16, 4, "ct5lp-hightpu-4t"),
        ("v6e-8", "2x4", 8, 1, "ct6e-standard-8t"),
        ("v4-8", "2x2x1", 4, 1, "ct4p-hightpu-4t"),
        ("v4-16", "2x2x2", 8, 2, "ct4p-hightpu-4t"),
        ("v5p-128", "4x4x4", 64, 16, "ct5p-hightpu-4t"),
        ("tpu7x-8", "2x2x1", 4, 1, "tpu7x-standard-4t"),
        ("TPU7x:4x4x4", "4x4x4", 64, 16, "tpu7x-standard-4t"),
    ],
)
def test_slices_are_as_google_sells_them(text, topology, chips, hosts, machine_type):
    tpu = parse_slice(text)
    assert (tpu.topology, tpu.chips, tpu.hosts, tpu.machine_type) == (topology, chips, hosts, machine_type)


def test_both_names_of_every_slice_parse_back():
    for tpu in (tpu for chip in CHIPS.values() for tpu in slices_of(chip)):
        assert parse_slice(str(tpu)) == parse_slice(tpu.name) == tpu


@pytest.mark.parametrize("text", ["", "v5e", "v5e:3x3", "v5e:2x2x1", "v4-4", "v9-8", "a100"])
def test_a_slice_that_does_not_exist_is_refused_with_real_ones(text):
    with pytest.raises(UserError, match="2x2"):
        parse_slice(text)


def test_chips_are_found_by_the_names_that_jax_gives_them():
    kinds = ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite"]
    assert [chip_for_device_kind(kind).generation for kind in kinds] == ["v4", "v5e", "v5p", "v6e"]
    assert chip_for_device_kind("cpu") is None


def test_cards_are_found_by_the_names_that_jax_slurm_and_users_give_them():
    assert all(chip_for_device_kind(card.device_kind) is card for card in CARDS.values())
    assert all(parse_gpus(f"{name}:2").chip is card for name, card in CARDS.items())
    names = ["nvidia_h100_80gb_hbm3", "A100-80GB", "a100_40gb", "RTX 4090", "a10g", "v100-32gb"]
    assert [card_named(name).sold_gigabytes for name in names] == [80, 80, 40, 24, 24, 32]
    assert not any(map(card_named, ["", "a100-20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "TPU v3"]))


def test_several_hosts_of_gpus_are_held_to_the_network():
    one, two = parse_gpus("h100:8"), parse_gpus("h100:16")
    assert (one.hosts, one.bandwidth, two.hosts, two.bandwidth) == (1, 450e9, 2, 200e9)
