# Python, git and everyday shell tools. A base without apt must bring them itself.
set -eu

if command -v apt-get >/dev/null; then
    python=
    python3 -c 'import ensurepip' 2>/dev/null || python='python3 python3-venv'
    apt-get update
    apt-get install -y --no-install-recommends $python ca-certificates curl file git jq less make patch procps ripgrep unzip
fi
python3 -m venv --without-pip /opt/coral/venv
