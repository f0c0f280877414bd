# Runs one install command with the host's settings, and leaves no cache or setting in the layer.
set -eu
umask 022

# The builder keeps only its proxy arguments out of an image's history, so the settings travel in one.
eval "${FTP_PROXY:-}"
unset FTP_PROXY

work=$(mktemp -d)
chmod 755 "$work"
export TMPDIR="$work" UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 npm_config_cache="$work/npm" npm_config_update_notifier=false
export DEBIAN_FRONTEND=noninteractive

# A build that is cut short is thrown away, so dpkg need not wait for the disk.
export APT_CONFIG="$work/apt.conf"
echo 'DPkg::Options:: "--force-unsafe-io"; DPkg::Use-Pty "false"; Acquire::Languages "none";' >"$APT_CONFIG"

if [ -s /opt/coral/certificates.pem ]; then
    bundle="$work/certificates.pem"
    cat /opt/coral/certificates.pem >"$bundle"
    cat /etc/ssl/certs/ca-certificates.crt >>"$bundle" 2>/dev/null || true
    echo "Acquire::https::CaInfo \"$bundle\";" >>"$APT_CONFIG"
    export SSL_CERT_FILE="$bundle" PIP_CERT="$bundle" NODE_EXTRA_CA_CERTS="$bundle" CURL_CA_BUNDLE="$bundle"
    export GIT_SSL_CAINFO="$bundle"
fi

"$@"
rm -rf "$work" /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin
