"""The kernel cache, tested on a tiny family of kernels in new processes."""

import os
import time

import numpy as np
import pytest

from tests.jit.new_process import call_in_new_process

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX permissions")

FAMILY = {
    "kernels.py": """
from pointserve.kernels.numba.jit import kernel
from pointserve.operators.tiny.constants import THOUSANDS
from pointserve.operators.tiny.helpers import tens

@kernel
def answer(array, at):
    return THOUSANDS + tens() + 1 + array[at]
""",
    "helpers.py": """
from pointserve.kernels.numba.jit import inline
from pointserve.operators.tiny import deeper

@inline
def tens():
    return deeper.hundreds() + 10
""",
    "deeper.py": """
from pointserve.kernels.numba.jit import inline

@inline
def hundreds():
    return 100
""",
    "constants.py": "THOUSANDS = 1000",
    "__init__.py": "",
}


class KernelPackage:
    def __init__(self, directory):
        self.directory, self.cache = directory, directory / "cache"
        (directory / "tiny").mkdir()
        for name, source in FAMILY.items():
            (directory / "tiny" / name).write_text(source)

    def edit(self, name, old, new):
        """Edit a file without changing its size or modification time."""
        file = self.directory / "tiny" / name
        before = file.stat()
        file.write_text(file.read_text().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def call_kernel(self, *, index=0, setup_code="", bounds_checks=False):
        """Return what a new process computes, and whether it had to compile."""
        settings = {
            "POINTSERVE_CACHE_DIR": str(self.cache),
            "NUMBA_BOUNDSCHECK": str(int(bounds_checks)),
        }
        return call_in_new_process(str(self.directory), settings, setup_code, index)

    def list_cached_files(self):
        return [path for path in self.cache.rglob("*") if path.is_file()]


@pytest.fixture
def package(tmp_path):
    return KernelPackage(tmp_path)


def test_code_is_kept_until_anything_in_it_changes(package):
    assert package.call_kernel() == "1111 compiled"
    assert package.call_kernel() == "1111 loaded"
    package.edit("kernels.py", "+ 1 +", "+ 2 +")
    assert package.call_kernel() == "1112 compiled"
    package.edit("helpers.py", "10", "20")
    assert package.call_kernel() == "1122 compiled"
    package.edit("deeper.py", "100", "200")
    assert package.call_kernel() == "1222 compiled"
    package.edit("constants.py", "1000", "2000")
    assert package.call_kernel() == "2222 compiled"


def test_bounds_checks_are_not_lost_to_code_that_was_cached_without_them(package):
    package.call_kernel()
    assert package.call_kernel(index=1, bounds_checks=True) == "IndexError compiled"


def test_the_directory_is_private_and_is_not_used_once_others_can_write_to_it(package):
    package.call_kernel(setup_code="import os; os.umask(0)")
    [directory] = package.cache.iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700
    modification_times = {path: path.stat().st_mtime_ns for path in package.list_cached_files()}
    for mode in 0o770, 0o707:
        directory.chmod(mode)
        assert package.call_kernel() == "1111 compiled"
    assert {
        path: path.stat().st_mtime_ns for path in package.list_cached_files()
    } == modification_times


def test_a_directory_of_another_user_is_not_used(package):
    package.call_kernel()
    [directory] = package.cache.iterdir()
    if os.getuid() == 0:  # A directory that root owns is always trusted.
        os.chown(directory, 12345, -1)
    as_other_user = "import os; os.getuid = lambda: 54321"
    assert package.call_kernel(setup_code=as_other_user) == "1111 compiled"


def test_kernels_run_where_no_directory_can_be_made(package):
    package.cache.write_text("a file, where a directory is expected")
    assert package.call_kernel() == "1111 compiled"


def test_kernels_run_where_no_file_can_be_written(package):
    """A limit on file size stops root too, which permissions do not."""
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert package.call_kernel(setup_code=limit_file_size) == "1111 compiled"
    assert package.call_kernel() == "1111 compiled"


def test_files_that_a_crash_left_empty_are_replaced(package):
    package.call_kernel()
    for path in package.list_cached_files():
        path.write_bytes(b"")
    assert package.call_kernel() == "1111 compiled"
    assert package.call_kernel() == "1111 loaded"


def test_a_corrupt_page_causes_a_recompilation(package):
    package.call_kernel()
    for path in package.list_cached_files():
        content = path.read_bytes()
        path.write_bytes(content[:200] + bytes(4096)[: len(content) - 200] + content[4296:])
    assert package.call_kernel() == "1111 compiled"
    assert package.call_kernel() == "1111 loaded"


def test_an_entry_that_holds_another_signature_is_not_loaded(package):
    """Two processes that saved at once could leave one signature's code in the other's file."""
    package.call_kernel(index=0)
    package.call_kernel(index=np.uint8(0))
    first, second = (path for path in package.list_cached_files() if path.suffix == ".nbc")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert package.call_kernel(index=0) == "1111 compiled"
    assert package.call_kernel(index=np.uint8(0)) == "1111 compiled"


def test_old_versions_are_evicted(package):
    root = package.cache / "kernels"
    root.mkdir(0o700, parents=True)
    ages = {f"pointserve.operators.tiny.kernels-{n}": n * 60 for n in range(1, 12)}
    ages |= {"recent_module-0": 3600, "idle_module-0": 31 * 24 * 3600}
    for name, age in ages.items():
        (root / name).mkdir()
        os.utime(root / name, (time.time() - age,) * 2)
    package.call_kernel()
    remaining = [name.rpartition(".")[2] for name in ages if (root / name).exists()]
    assert remaining == [*(f"kernels-{n}" for n in range(1, 8)), "recent_module-0"]
    assert package.call_kernel() == "1111 loaded"
