from pathlib import Path


def pytest_collection_modifyitems(items):
    """Run the warm-up tests last, so that they also see what other tests had to compile."""
    items.sort(key=lambda item: item.path == Path(__file__).with_name("test_warm_up.py"))
