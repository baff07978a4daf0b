import os


def declare_plugin(directory, name, target):
    """Write a plug-in's metadata to `directory`, and return the environment that exposes it."""
    (metadata_directory := directory / f"{name}-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[pointserve.backends]\n{name} = {target}\n"
    )
    paths = [str(directory), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
