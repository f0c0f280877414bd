"""Which hosts are open. No test here makes a connection or looks a name up."""

from ipaddress import ip_address

import pytest

from coral_mcp.errors import CoralError
from coral_mcp.gateway.allowlist import Allowlist, is_public, parse_pattern, parse_target

CLOSED = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.17.0.1 192.168.1.1 169.254.169.254 100.64.0.1 198.18.0.1 192.0.0.192
    224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::127.0.0.1
    ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1
""".split()  # noqa: SIM905
PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"]


def test_only_global_unicast_addresses_are_public():
    assert [each for each in CLOSED + PUBLIC if is_public(ip_address(each))] == PUBLIC


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "127.0.0.1.", "[::ffff:7f00:1]"])
def test_odd_spellings_are_read_as_the_address(host):
    assert str(parse_target(f"{host}:80")) == "127.0.0.1:80"


@pytest.mark.parametrize(
    "typed",
    ["", "*", "*.", "a.*.org", "https://a.org", "a.org/x", "a.org:0", "a.org:99999", "a b", "*.1.2", "1.2.3.999"],
)
def test_a_bad_pattern_is_refused_with_the_form(typed):
    with pytest.raises(CoralError, match=r"like example\.org"):
        parse_pattern(typed)


@pytest.mark.parametrize(
    ("allowed", "target", "address", "opens"),
    [
        ("", "a.test:443", PUBLIC[0], False),
        ("A.test", "a.TEST.:8443", PUBLIC[0], True),
        ("a.test", "b.a.test:443", PUBLIC[0], False),
        ("a.test:80", "a.test:443", PUBLIC[0], False),
        ("*.a.test", "c.b.a.test:443", PUBLIC[0], True),
        ("*.a.test", "ba.test:443", PUBLIC[0], False),
        ("*.a.test", "b.a.test:443", "10.0.0.1", False),
        ("a.test", "a.test:443", "10.0.0.1", True),
        ("a.test", "a.test:80", "169.254.0.9", False),
        ("a.test", "a.test:80", "::ffff:169.254.0.9", False),
        ("10.0.0.1:80", "10.0.0.1:80", "10.0.0.1", True),
        ("web", "a.test:443", PUBLIC[0], True),
        ("web", "a.test:25", PUBLIC[0], False),
        ("web", "localhost:80", "127.0.0.1", False),
    ],
)
def test_what_a_pattern_opens(allowed, target, address, opens):
    reach = Allowlist(web=True) if allowed == "web" else Allowlist().plus(allowed.split())
    target = parse_target(target)
    assert (reach.lists(target) and reach.admits(target, ip_address(address))) == opens
