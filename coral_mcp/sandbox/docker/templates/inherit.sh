# A task names its own image for what that holds, so its Python packages stay importable, after the task's own.
set -eu

ours=$(/opt/coral/venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
python3 -c 'import site; [print(f"import site; site.addsitedir({each!r})") for each in site.getsitepackages()]' |
    grep -v /opt/coral/venv >"$ours/image.pth" || true
