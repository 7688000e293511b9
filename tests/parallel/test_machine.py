import os

import pytest
from jax._src.clusters.cloud_tpu_cluster import GkeTpuCluster

from kithara_lite.errors import UserError
from kithara_lite.parallel import machine
from tests.support.machines import attach_tpus


@pytest.fixture
def addresses(monkeypatch, tmp_path):
    """The file that lists the hosts of a TPU machine."""
    attach_tpus(monkeypatch, tmp_path / "pci")
    monkeypatch.setattr(os, "environ", {"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "hosts")})
    return tmp_path / "hosts"


@pytest.mark.parametrize(("listed", "others"), [(["w0:8471", "w1:8471"], "alone"), (["w0:8471"], "a,b")])
def test_the_file_of_addresses_comes_before_the_variables(addresses, listed, others):
    addresses.write_text(",".join(listed) + "\n")
    os.environ.update(TPU_PROCESS_ADDRESSES=others, TPU_WORKER_HOSTNAMES=others, TPU_SKIP_MDS_QUERY="1")
    assert machine.may_be_tpu_pod() == (len(listed) > 1)
    assert GkeTpuCluster._get_worker_list_in_slice() == listed


def test_a_missing_or_empty_file_of_addresses_is_not_taken_for_one_host(addresses):
    with pytest.raises(UserError, match=r"TPU_PROCESS_ADDRESSES_PATH.*No such file"):
        machine.may_be_tpu_pod()
    addresses.write_text("\n")
    with pytest.raises(UserError, match="It is empty"):
        machine.may_be_tpu_pod()
