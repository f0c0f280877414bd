"""Downloads the files of `grader.datasets`, and puts them into a run's copy of the task."""

import hashlib
import os
import runpy
import shutil
import ssl
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from coral_mcp import locations
from coral_mcp.errors import CoralError
from coral_mcp.task.spec import DatasetSpec, GraderSpec

VARIABLE = "CORAL_MCP_DATASETS"
Prepare = Callable[[dict[str, Path], Path, Path], None]


@dataclass(frozen=True)
class Datasets:
    files: dict[str, Path] = field(default_factory=dict)
    """The path of each on this machine. They hold the answers, so sandboxes must not see these paths."""
    warnings: tuple[str, ...] = ()
    prepare: Prepare | None = None

    def install(self, grader: Path, data: Path) -> None:
        """Fill the grader's folder. A bundled grader may split the files, and put folders for agents in `data`."""
        try:
            if self.prepare:
                self.prepare(self.files, grader, data)
            else:
                for name, file in self.files.items():
                    shutil.copyfile(file, grader / name)
        except (OSError, ValueError) as error:
            raise CoralError(f"Cannot use the task's datasets: {error}. Check the files, and {VARIABLE}.") from None


def fetch_datasets(grader: GraderSpec) -> Datasets:
    """Find each file in the folder that the user names, else in the cache, else download it."""
    if not grader.datasets:
        return Datasets()
    try:
        if not (folder := os.environ.get(VARIABLE)):
            files = {name: _cached(name, dataset) for name, dataset in grader.datasets.items()}
            return Datasets(files, (), _prepare_function(grader))
        files = {
            name: _in_user_folder(Path(folder).expanduser(), name, dataset) for name, dataset in grader.datasets.items()
        }
        changed = [file for name, file in files.items() if _sha256(file) != grader.datasets[name].sha256]
    except OSError as error:
        advice = f"Check the permissions and free space, or set CORAL_MCP_CACHE or {VARIABLE} to a folder of yours."
        raise CoralError(f"Cannot read or store the task's datasets: {error}. {advice}") from None
    warnings = (f"{file} has another sha256 than the task expects, so scores are not comparable." for file in changed)
    return Datasets(files, tuple(warnings), _prepare_function(grader))


def _prepare_function(grader: GraderSpec) -> Prepare | None:
    """The function in the grader's `prepare.py`. It runs outside any sandbox, so only a bundled grader may have one."""
    script = locations.bundled("evaluators") / (grader.use or "") / "prepare.py"
    return runpy.run_path(str(script))["prepare"] if grader.use and script.is_file() else None


def _in_user_folder(folder: Path, name: str, dataset: DatasetSpec) -> Path:
    if not (folder / name).is_file():
        raise CoralError(
            f"{VARIABLE} must name a folder that holds {name}, and {folder} does not. "
            f"Save {dataset.url} there, or unset the variable to have it downloaded."
        )
    return (folder / name).resolve()


def _cached(name: str, dataset: DatasetSpec) -> Path:
    file = locations.datasets() / dataset.sha256
    if file.is_file() and _sha256(file) == dataset.sha256:
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        partial = Path(scratch, name)
        with partial.open("wb") as stream, closing(_download(name, dataset.url)) as chunks:
            stream.writelines(chunks)
        if (found := _sha256(partial)) != dataset.sha256:
            raise CoralError(
                f"What {dataset.url} sent has the sha256 {found}, but the task expects {dataset.sha256}. "
                f"A proxy may have answered in its place, or the source has changed. {_manual_advice(name)}"
            )
        partial.replace(file)
    return file


def _download(name: str, url: str) -> Generator[bytes, None, None]:
    import httpx2  # Slow to load, and most tasks download nothing.

    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=30, verify=_tls_context()) as response:
            if not response.is_success:
                raise CoralError(
                    f"Cannot download {url}: the answer was {response.status_code}. {_manual_advice(name)}"
                )
            yield from response.iter_bytes()
    # The last three come from proxy and certificate settings that cannot be used.
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
        raise CoralError(
            f"Cannot download {url}: {str(error) or type(error).__name__}. "
            f"Check the connection, HTTPS_PROXY and SSL_CERT_FILE. {_manual_advice(name)}"
        ) from None


def _tls_context() -> ssl.SSLContext | bool:
    bundles = filter(None, map(os.environ.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")))
    return ssl.create_default_context(cafile=bundle) if (bundle := next(bundles, None)) else True


def _manual_advice(name: str) -> str:
    return f"You can also get the file another way, save it as {name}, and set {VARIABLE} to its folder."


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
