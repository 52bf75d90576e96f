"""The Parquet files of a data set on the Hugging Face hub: `hf://owner/name[@revision][/folder]`."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from ablate.data.sources.parquet_shards import files_by_split
from ablate.data.sources.source import Notify
from ablate.errors import InputError
from ablate.study.data import HUB_PREFIX, DataSpec


def _parsed(source: str) -> tuple[str, str, str]:
    """The data set's name, its revision, and the folder or file in it."""
    from huggingface_hub import errors, parse_hf_uri

    # With no kind of repository in it, the hub takes an address for a model's.
    with suppress(errors.HfUriError):
        uri = parse_hf_uri(f"{HUB_PREFIX}datasets/{source.removeprefix(HUB_PREFIX).removeprefix('datasets/')}")
        if ".." not in uri.path_in_repo.split("/"):
            return uri.id, uri.revision or "main", uri.path_in_repo
    raise InputError(f"data.source: expected hf://owner/name, then perhaps @revision and /folder, not {source}")


def download(spec: DataSpec, notify: Notify) -> Path:
    """Their folder in the hub's cache, which also serves when the hub is out of reach. No script is fetched."""
    import huggingface_hub

    source = spec.source
    name, revision, inside = _parsed(source)
    # With telemetry on, the library makes a request of its own and describes this machine in each of ours.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        in_repo = huggingface_hub.HfApi().list_repo_files(name, revision=revision, repo_type="dataset")
    except Exception:  # the download says what is wrong, or finds the cached copy
        in_repo = None
    if in_repo is not None:  # so that a wrong address is refused before gigabytes arrive
        paths = [PurePosixPath(path) for path in in_repo if path.endswith(".parquet")]
        if not (files := [path.relative_to(inside) for path in paths if path.is_relative_to(inside)]):
            raise InputError(f"{source} has no Parquet files; download it, and give its folder as data.source")
        files_by_split(files, spec)
    notify(f"Reading {source} through the Hugging Face hub's cache")
    pattern = inside if inside.endswith(".parquet") else str(PurePosixPath(inside, "*.parquet"))
    try:
        folder = huggingface_hub.snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=pattern)
    except Exception as error:  # of the library, or of whichever HTTP client it uses
        raise InputError(
            f"cannot download {source} from the Hugging Face hub: {' '.join(str(error).split())[:300]}\n"
            "Check the name; for a private or gated data set, set HF_TOKEN."
        ) from error
    return Path(folder, inside)
