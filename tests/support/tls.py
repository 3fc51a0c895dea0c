"""A loopback server that speaks https, with a certificate of its own making."""

import datetime
import ipaddress
import ssl
from contextlib import suppress

import servers
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificate(folder):
    """Returns the paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    serial, day = x509.random_serial_number(), datetime.timedelta(days=1)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"test {serial}")])
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, certificate_path, key_path = serialization.Encoding.PEM, folder / "certificate.pem", folder / "key.pem"
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return certificate_path, key_path


class SecureSite(servers.Site):
    """Nobody trusts it who is not given the file `certificate`."""

    def __init__(self, folder):
        self.certificate, key = write_certificate(folder)
        self.context, self.connections = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), 0
        self.context.load_cert_chain(self.certificate, key)
        super().__init__()
        self.url = self.url.replace("http:", "https:")

    def finish_request(self, request, address):
        self.connections += 1
        with suppress(ssl.SSLError, ConnectionError), self.context.wrap_socket(request, server_side=True) as secure:
            super().finish_request(secure, address)
