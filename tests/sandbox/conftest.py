import zipfile

import pytest

from tests.support.sandboxes import opened


@pytest.fixture
def run_folder(tmp_path):
    folder = tmp_path / "a run: with, marks"
    (folder / "workspace").mkdir(parents=True)
    (folder / "database").write_text("secret")
    return folder


@pytest.fixture
async def stage(backend_name, run_folder):
    async with opened(backend_name, hidden=[run_folder]) as opened_stage:
        yield opened_stage


@pytest.fixture
def make_wheel():
    def make(folder, name):
        path = folder / f"{name}-1.2-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name}.py", "ANSWER = 42\n")
            wheel.writestr(f"{name}-1.2.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
            wheel.writestr(
                f"{name}-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{name}-1.2.dist-info/RECORD", "")
        return path

    return make
