import pytest

from pointserve.core.machine import get_cpu_count, get_memory_limit
from pointserve.core.memory import MIB

V1_LIMITS = {
    "cpu/{}cpu.cfs_quota_us": "50000",
    "cpu/{}cpu.cfs_period_us": "100000",
    "memory/{}memory.limit_in_bytes": "1048576",
}
V2_LIMITS = {"{}cpu.max": "50000 100000", "{}memory.max": "1048576"}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


@pytest.mark.parametrize("limited_group", ["", "slurm/", "slurm/job_1/"])
@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job_1", V2_LIMITS),
        ("4:memory:/slurm/job_1\n3:cpu,cpuacct:/slurm/job_1", V1_LIMITS),
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_the_cgroup_and_its_ancestors_apply(
    tmp_path, membership, limits, limited_group
):
    write_file(tmp_path / "proc/self/cgroup", membership)
    for name, text in limits.items():
        write_file(tmp_path / "sys/fs/cgroup" / name.format(limited_group), text)
    assert (get_cpu_count(tmp_path), get_memory_limit(tmp_path)) == (1, MIB)


def test_without_a_quota_the_whole_machine_is_usable(tmp_path):
    expected = get_cpu_count(tmp_path), get_memory_limit(tmp_path)
    write_file(tmp_path / "proc/self/cgroup", "0::/own")
    write_file(tmp_path / "sys/fs/cgroup/own/cpu.max", "max 100000")
    write_file(tmp_path / "sys/fs/cgroup/own/memory.max", "max")
    write_file(tmp_path / "sys/fs/cgroup/other/memory.max", "1048576")
    assert (get_cpu_count(tmp_path), get_memory_limit(tmp_path)) == expected
