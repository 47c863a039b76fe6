"""Which addresses web_fetch may connect to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # older Pythons call most of it global


def is_public(text: str) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        carried = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        carried = carried or address.ipv4_mapped or address.sixtofour
        if carried is None:
            return address in _GLOBAL_UNICAST and address.is_global
        address = carried
    return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS
