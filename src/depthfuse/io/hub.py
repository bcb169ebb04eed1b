"""Downloads from the Hugging Face Hub, which are the package's only use of the network."""

import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from depthfuse.errors import DepthfuseError
from depthfuse.progress import log

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
HUB_PREFIX = "hf:"
DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_BACKBONE_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
SEGMENTER_FIX = f"Give --segmenter a directory with SAM 2's {CONFIG_FILE} and {WEIGHTS_FILE}."

# The pretrained models that the recipes and the docs name. Only these need no HUB_PREFIX. A saved model requires the
# exact weights that it was trained with, so a revision must never change.
_PINNED_REVISIONS = {
    DEFAULT_BACKBONE: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    DEFAULT_SEGMENTER: "de431c4043854a71d8101e17995dfe596bf101a5",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_REPOSITORY_ID = re.compile(r"\w[\w-]*/[\w.-]+")


def is_hub_reference(name: object) -> bool:
    """Return whether `name` is a string that starts with HUB_PREFIX, or the id of a pinned model."""
    return isinstance(name, str) and (name.startswith(HUB_PREFIX) or name in _PINNED_REVISIONS)


def is_repository_id(name: object) -> bool:
    """Return whether `name` is a string of the form OWNER/NAME. A relative path can have that form too."""
    return isinstance(name, str) and _REPOSITORY_ID.fullmatch(name) is not None


def add_prefix_hint(fix: str, name: object) -> str:
    """Return `fix`, followed by the hub reference for `name` if that could be meant as a repository id."""
    if is_repository_id(name):
        return f"{fix} For a repository on the Hugging Face Hub, write {HUB_PREFIX}{name}."
    return fix


def find_model_directory(name: str, description: str, fix: str) -> Path:
    """Return the directory `name`, or else the download of the hub reference `name`. See `download_model_files`."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_reference(name):
        raise DepthfuseError(
            f"{description} {name} is unknown: there is no such directory. {add_prefix_hint(fix, name)}"
        )
    return download_model_files(name, description, fix)


def download_model_files(
    reference: str, description: str, fix: str, subdirectory: str | None = None, optional_name: str | None = None
) -> Path:
    """Return the local directory with a repository's config and weights. Cached files cause no network request.

    `reference` is [hf:]OWNER/NAME[@REVISION]. `description`, such as "The backbone", starts the error message, and
    `fix` ends it. The file `optional_name` is downloaded with the others if the repository has it.
    """
    repository, _, requested_revision = reference.removeprefix(HUB_PREFIX).partition("@")
    if not (is_repository_id(repository) and _is_accepted_by_client(repository)):
        raise DepthfuseError(f"{description} {reference} is invalid. Write {HUB_PREFIX}OWNER/NAME[@REVISION].")
    import huggingface_hub.constants
    import huggingface_hub.errors

    # The client reads the environment variable once, so it has no effect if the client was imported before depthfuse.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    revision = requested_revision or _PINNED_REVISIONS.get(repository)
    prefix = f"{subdirectory}/" if subdirectory else ""
    file_names = [prefix + CONFIG_FILE, prefix + WEIGHTS_FILE]
    if directory := _find_cached_directory(repository, file_names, revision):
        return directory
    log.info("Downloading %s from the Hugging Face Hub.", repository)
    try:
        if optional_name:  # first, so that an interrupted download does not leave a complete model without it
            with suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(repository, prefix + optional_name, revision=revision)
        paths = [huggingface_hub.hf_hub_download(repository, name, revision=revision) for name in file_names]
    except Exception as error:  # the client propagates the exceptions of whichever HTTP library it uses
        problem = f"{description} {reference} cannot be downloaded ({_describe_download_error(error)})."
        # An offline machine may have only a snapshot from before the pinned revision. Models verify its SHA-256.
        if not requested_revision and (directory := _find_cached_directory(repository, file_names, None)):
            log.warning("%s Its cached revision %s is used.", problem, directory.name)
            return directory
        raise DepthfuseError(f"{problem} {fix}") from None
    return Path(paths[0]).parent


def _is_accepted_by_client(repository: str) -> bool:
    """Return whether the hub's client accepts the id `repository`. It rejects a suffix such as `.git`."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except HFValidationError:
        return False
    return True


def _find_cached_directory(repository: str, file_names: list[str], revision: str | None) -> Path | None:
    """Return the directory of `file_names` in the hub's cache, or None unless it has all. None is the main branch."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repository, name, revision=revision) for name in file_names]
    if all(isinstance(path, str) for path in paths):
        return Path(str(paths[0])).parent
    return None


def _describe_download_error(error: BaseException) -> str:
    """Return the HTTP status of `error` or of one of its causes, or else the type and message of the first cause."""
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if status_code is not None:
        phrase = HTTPStatus(status_code).phrase if status_code in HTTPStatus else ""
        return f"HTTP {status_code} {phrase}".rstrip()
    if error.__cause__ is not None:
        return _describe_download_error(error.__cause__)
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
