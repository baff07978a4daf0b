"""The import hook, on a package with the directory layout of an unbuilt checkout."""

from tests.compat.scripts import run_script

SOURCES = {
    "__init__.py": "from .version import __version__",
    "models/detectors/detector3d_template.py": "",
    "models/backbones_2d/base_bev_backbone.py": "import numpy as np",
    "ops/iou3d_nms/iou3d_nms_utils.py": "from . import iou3d_nms_cuda\nnms_gpu = unpatched = 5",
}


def write_package(directory):
    for name, source in SOURCES.items():
        path = directory / "pcdet" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)


def test_an_unbuilt_package_gets_its_version_extensions_and_wrappers(tmp_path):
    write_package(tmp_path)
    script = """
        import sys

        import numpy as np
        import pcdet.models.detectors.detector3d_template
        import torch
        from pcdet.models.backbones_2d import base_bev_backbone
        from pcdet.ops.iou3d_nms import iou3d_nms_utils

        keep, _ = iou3d_nms_utils.nms_gpu(torch.ones(2, 7), torch.arange(2.0), 0.5)
        print(pcdet.__version__, keep.tolist(), iou3d_nms_utils.unpatched)
        print(base_bev_backbone.np.round(2.2).astype(base_bev_backbone.np.int), hasattr(np, "int"))
        torch.save({"lr": np.float64(0.5)}, sys.argv[1], _use_new_zipfile_serialization=False)
        print(torch.load(sys.argv[1], weights_only=True)["lr"])
    """
    output = run_script(tmp_path, script, tmp_path / "checkpoint.pth")
    assert output.splitlines() == ["0.6.0 [1] 5", "2 False", "0.5"]
