# Arguments: uv's version, then the end of its command line. uv itself stays out of the image.
set -eu

python3 -m venv "$TMPDIR/uv"
"$TMPDIR/uv/bin/pip" install --quiet --disable-pip-version-check "uv==$1"
shift
# CORAL's graders depend on this name, but the public package that has it is an unrelated project.
echo 'coral; sys_platform == "never"' >"$TMPDIR/overrides.txt"
export UV_OVERRIDE="$TMPDIR/overrides.txt"
"$TMPDIR/uv/bin/uv" pip install --python /opt/coral/venv/bin/python --compile-bytecode --color=never "$@"
