"""Pinned files of a model on the Hugging Face Hub, read from its cache or from a weights directory."""

from dataclasses import dataclass, field
from pathlib import Path

from viewgraph.core.errors import UserError
from viewgraph.core.host_state import override_attributes
from viewgraph.storage.downloads import has_checksum, require_weights_file, wrap_download_errors

WEIGHTS_FILE_NAME = "model.safetensors"
MAX_HUB_TIMEOUT_SECONDS = 3600  # the Hub's client overflows on a timeout of over 24 days


@dataclass(frozen=True)
class Checkpoint:
    """A revision of a repository on the Hub.

    The methods read `weights_directory/repository` and use no network. If `weights_directory` is None, they read the
    Hub's cache and download what it lacks. Either way they verify each file's checksum.
    """

    repository: str
    revision: str  # a commit hash
    checksums: dict[str, str] = field(hash=False)  # the SHA-256 of each file, by name; includes WEIGHTS_FILE_NAME

    def fetch_weights(self, weights_directory: Path | None) -> Path:
        """Fetch every file, and return the path of the weights."""
        return self.fetch_directory(weights_directory) / WEIGHTS_FILE_NAME

    def fetch_directory(self, weights_directory: Path | None) -> Path:
        """Fetch every file, and return the directory that holds them."""
        paths = [self.fetch_file(file_name, weights_directory) for file_name in self.checksums]
        return paths[0].parent

    def fetch_file(self, file_name: str, weights_directory: Path | None) -> Path:
        if weights_directory:
            return self._verify_local_file(file_name, weights_directory)
        import huggingface_hub  # slow to import

        expected = self.checksums[file_name]
        cached_path = huggingface_hub.try_to_load_from_cache(self.repository, file_name, revision=self.revision)
        if isinstance(cached_path, str) and has_checksum(Path(cached_path), expected):
            return Path(cached_path)
        path = self._download_file(file_name, replace_cached=isinstance(cached_path, str))
        if not has_checksum(path, expected):
            raise UserError(
                f"The download of {self.repository}/{file_name} has the wrong checksum "
                f"(expected SHA-256 {expected}). Try again."
            )
        return path

    def _verify_local_file(self, file_name: str, weights_directory: Path) -> Path:
        path = weights_directory.resolve() / self.repository / file_name
        expected = self.checksums[file_name]
        if not has_checksum(require_weights_file(path), expected):
            raise UserError(
                f"{path} is not the file that viewgraph is pinned to, whose checksum (SHA-256) is {expected}.\n"
                "Run `viewgraph fetch --out DIR` to create a new weights directory."
            )
        return path

    def _download_file(self, file_name: str, replace_cached: bool) -> Path:
        from huggingface_hub import constants, hf_hub_download  # slow to import

        # The client reads these from the environment once, and they then take precedence over its arguments.
        timeouts = {
            name: min(getattr(constants, name), MAX_HUB_TIMEOUT_SECONDS)
            for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
        }
        with (
            wrap_download_errors(f"{self.repository}/{file_name}"),
            override_attributes(constants, HF_HUB_DISABLE_TELEMETRY=True, **timeouts),
        ):
            path = hf_hub_download(self.repository, file_name, revision=self.revision, force_download=replace_cached)
        return Path(path)
