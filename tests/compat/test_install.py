"""`install`, `redirect_cuda` and `pointserve run`. Each runs in a new process."""

import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from pointserve.compat.import_hook import DropInFinder
from pointserve.compat.manifest import read_manifests
from pointserve.compat.placeholders import create_placeholder
from tests.compat.scripts import run_python, run_script


@pytest.fixture
def finder(tmp_path, monkeypatch):
    """An active finder, with the packages `original` and `dropin` on the path."""
    sources = {
        "original/__init__.py": "",
        "original/wrapper.py": "from . import extension\nkept = replaced = 'original'",
        "dropin/__init__.py": "",
        "dropin/child.py": "class Layer: pass",
        "dropin/patch.py": "__all__ = ['replaced']\nkept = replaced = 'drop-in'",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    finder = DropInFinder()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    yield finder
    for name in [name for name in sys.modules if name.startswith(("original", "dropin"))]:
        del sys.modules[name]


def test_replaced_package_shares_its_submodules(finder):
    finder.replacements["original"] = "dropin"
    assert find_spec("original") is not None
    assert "dropin" not in sys.modules
    assert import_module("original.child") is import_module("dropin.child")
    with pytest.raises(ModuleNotFoundError, match=r"original\.wrapper"):
        import_module("original.wrapper")


def test_extension_is_replaced_and_its_wrapper_is_patched(finder):
    finder.replacements["original.extension"] = "dropin.child"
    finder.patches["original.wrapper"] = "dropin.patch"
    wrapper = import_module("original.wrapper")
    assert wrapper.extension is import_module("dropin.child")
    assert (wrapper.kept, wrapper.replaced) == ("original", "drop-in")


def test_manifests_name_existing_modules_and_do_not_overlap():
    tables = [
        table
        for each in read_manifests()
        for table in (each.replacements, each.patches, each.fallbacks)
    ]
    originals = [name for table in tables for name in table]
    assert "spconv" in originals
    assert len(originals) == len(set(originals))
    assert [name for table in tables for name in table.values() if not find_spec(name)] == []


def test_placeholder_can_be_subclassed_and_names_itself_when_used():
    placeholder = create_placeholder("library.Layer")
    for use in placeholder, placeholder.apply, type("Subclass", (placeholder,), {}):
        with pytest.raises(NotImplementedError, match=r"library\.Layer is not implemented"):
            use(1, size=2)


def test_install_is_explicit_lazy_and_repeatable():
    source = """
import sys
from pointserve.compat import install
finder_count = len(sys.meta_path)
install(), install(redirect_cuda=True)
print(len(sys.meta_path) - finder_count, {"torch", "numpy", "spconv"} & sys.modules.keys())
"""
    assert run_python("-c", source).stdout == "2 set()\n"


def test_fallback_is_used_only_without_the_real_module(tmp_path):
    source = "import pointops; print(pointops.__name__)"
    assert run_script(tmp_path, source) == "pointserve.compat.pointcept.pointops\n"
    (tmp_path / "pointops.py").touch()
    assert run_script(tmp_path, source) == "pointops\n"


def test_install_refuses_a_library_that_is_already_imported(tmp_path):
    (tmp_path / "spconv.py").touch()
    source = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import spconv, pointserve.compat"
    process = run_python("-c", f"{source}; pointserve.compat.install()")
    assert "ImportError: spconv is already imported" in process.stderr


def test_run_passes_arguments_and_exit_status_and_keeps_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    script = tmp_path / "script.py"
    script.write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    source = (
        f"import os; os.environ['PYTHONPATH'] = os.pathsep.join([{str(tmp_path)!r}, *sys.path]); "
        "from pointserve.cli import main; main()"
    )
    process = run_python("-c", f"import sys; {source}", "run", script, "--help", "--redirect-cuda")
    assert process.stdout == "customized\n__main__ ['--help', '--redirect-cuda']\n"
    assert process.returncode == 7


def test_run_reports_a_missing_script(tmp_path):
    process = run_python("-m", "pointserve", "run", tmp_path / "absent.py")
    assert process.returncode == 2
    assert "absent.py" in process.stderr


def test_run_covers_dataloader_workers_and_child_processes(tmp_path):
    source = """
        import subprocess, sys
        import torch

        def load_sample(indices):
            import cumm.tensorview
            return cumm.tensorview.__name__, torch.zeros(1).cuda().device.type

        if __name__ == "__main__":
            for method in "fork", "forkserver", "spawn":
                options = dict(num_workers=1, multiprocessing_context=method)
                for sample in torch.utils.data.DataLoader([0], collate_fn=load_sample, **options):
                    print(*sample)
            child = [sys.executable, "-c", "import cumm; print(cumm.__name__)"]
            print(subprocess.check_output(child, text=True), end="")
    """
    lines = run_script(tmp_path, source, redirect_cuda=True).splitlines()
    assert lines == ["pointserve.compat.cumm.tensorview cpu"] * 3 + ["pointserve.compat.cumm"]


def test_redirect_cuda_runs_a_script_that_hard_codes_cuda(tmp_path):
    source = """
        import sys
        import spconv, spconv.pytorch.utils
        import torch
        from spconv.pytorch import SparseConvTensor, SubMConv3d

        assert float(spconv.__version__[2:]) >= 2.2
        assert torch.jit.script(torch.nn.ReLU())(torch.tensor(-1)) == 0
        torch.cuda.set_device(0)
        device = torch.device("cuda", torch.cuda.current_device())
        with torch.cuda.device(device):
            tensors = [
                torch.cuda.IntTensor(2, 4).zero_(),
                torch.arange(3, device=device),
                torch.ones_like(torch.ones(1), device="cuda:0"),
                torch.ones(1).new_zeros(2, device=0),
                torch.ones(1).pin_memory().to(device, torch.float64, non_blocking=True),
                torch.ones(1).type("torch.cuda.LongTensor"),
            ]
        torch.save(tensors, sys.argv[1])
        tensors = torch.load(sys.argv[1], map_location="cuda:0")
        print(*{tensor.device for tensor in tensors}, *(tensor.dtype for tensor in tensors[4:]))

        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        layer = SubMConv3d(2, 3, 3).cuda().to("cuda")
        model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[0])
        x = SparseConvTensor(torch.ones(2, 2).cuda(), tensors[0], [1, 1, 1], 1)
        model(x).features.sum().backward()
        torch.cuda.synchronize()
        print(layer.bias.grad.tolist())
    """
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    output = run_script(
        tmp_path, source, tmp_path / "tensors.pt", redirect_cuda=True, environment=environment
    )
    assert output == "cpu torch.float64 torch.int64\n[2.0, 2.0, 2.0]\n"


def test_a_child_without_pointserve_variables_gets_no_drop_in_modules(tmp_path):
    """The Ascend worker starts this way, and must import the real mx_driving."""
    source = """
        import os, subprocess, sys
        program = "import sys; print('pointserve.compat' in sys.modules)"
        stripped = {k: v for k, v in os.environ.items() if not k.startswith("POINTSERVE_")}
        for environment in os.environ, stripped:
            subprocess.run([sys.executable, "-c", program], env=environment)
    """
    assert run_script(tmp_path, source).split() == ["True", "False"]
