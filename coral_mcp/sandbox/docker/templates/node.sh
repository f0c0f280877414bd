# Node and npm, for every agent CLI. Debian's npm brings hundreds of packages, so Node's own corepack fetches it.
set -eu
npm=npm@10.9.2

command -v npm >/dev/null && exit
apt-get update
apt-get install -y --no-install-recommends nodejs

export COREPACK_HOME="$TMPDIR/corepack" COREPACK_ENABLE_DOWNLOAD_PROMPT=0 COREPACK_DEFAULT_TO_LATEST=0
if [ -n "${npm_config_registry:-}" ]; then export COREPACK_NPM_REGISTRY="${npm_config_registry%/}"; fi
corepack "$npm" install --global --prefix /usr/local --no-audit --no-fund "$npm" ||
    apt-get install -y --no-install-recommends npm
