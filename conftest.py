"""With a model named, pytest in this checkout checks that model. Without one, it runs the project's own tests."""


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--tokcheck-model", None) and collection_path.is_relative_to(config.rootpath / "tests"):
        return True
    return None
