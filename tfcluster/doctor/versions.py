"""Whether the installed packages are the ones that tfcluster and TensorFlow ask for."""

import platform
import shlex
from importlib import metadata

import tfcluster
from tfcluster.doctor.finding import Finding

_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu", "tensorflow-rocm")


def check_versions() -> Finding:
    builds = [name for name in _TENSORFLOWS if _version(name)]
    if not builds:
        return Finding("problem", "TensorFlow is not installed.", "Run `pip install tensorflow`.")
    shown = [f"{name} {_version(name)}" for name in (*builds, "keras", "numpy") if _version(name)]
    text = f"Python {platform.python_version()}, tfcluster {tfcluster.__version__}, "
    text += f"{', '.join(shown)}."
    if len(builds) > 1:
        return Finding(
            "warning",
            f"{text} These builds of TensorFlow overwrite each other's files.",
            f"Run `pip uninstall {' '.join(builds)}`, and install one of them again.",
        )
    # Only a warning, since the cluster that is started next shows whether it matters.
    if unmet := _unmet("tfcluster", builds[0]) | _unmet(builds[0], builds[0]):
        return Finding(
            "warning",
            " ".join([text, *unmet.values()]),
            f"Run `pip install {shlex.join(unmet)}`.",
        )
    return Finding("ok", text)


def _unmet(package: str, tensorflow: str) -> dict[str, str]:
    """For each requirement of the package that is not met, a sentence that says so."""
    from packaging.requirements import Requirement

    unmet = {}
    for need in map(Requirement, (_version(package) and metadata.requires(package)) or ()):
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        name = tensorflow if need.name == "tensorflow" else need.name
        found = _version(name)
        if not found or not need.specifier.contains(found, prereleases=True):
            wanted = f"{name}{need.specifier}"
            unmet[wanted] = f"{package} needs {wanted}, but {found or 'none'} is installed."
    return unmet


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
