def pytest_ignore_collect(collection_path, config):
    """Building the release takes minutes, and needs git's history."""
    if collection_path.name == "test_built_release.py" and not config.getoption("long"):
        return True
    return None
