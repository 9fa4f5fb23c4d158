"""What depends on the release of TRL. Its metadata is read, since importing it would load torch."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version


def trl_looks_for_a_bos() -> bool:
    """From 1.21, TRL adds no special tokens to a text that starts with bos_token. An unknown trainer may."""
    try:
        return Version(version("trl")) >= Version("1.21")
    except PackageNotFoundError:
        return False
