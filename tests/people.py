"""The tenants file that the tests share, and its keys."""

from hashlib import sha256

KEYS = {
    name: f"sg-test-key-of-{name}"
    for name in ("acme", "alice", "bob", "app", "globex", "globex-alice", "clinic", "nurse", "former")
}
HASHES = {name: sha256(key.encode()).hexdigest() for name, key in KEYS.items()}
TENANTS = f"""\
version: 1
tenants:
  acme:
    keys:
      - {{sha256: "{HASHES["acme"]}"}}
      - {{sha256: "{HASHES["alice"]}", user: alice}}
      - {{sha256: "{HASHES["bob"]}", user: bob}}
      - {{sha256: "{HASHES["app"]}", user_header: X-OpenWebUI-User-Id}}
  globex:
    keys:
      - {{sha256: "{HASHES["globex"]}"}}
      - {{sha256: "{HASHES["globex-alice"]}", user: alice}}
  clinic:
    scope: user
    epoch: 1
    keys:
      - {{sha256: "{HASHES["clinic"]}"}}
      - {{sha256: "{HASHES["nurse"]}", user: nurse}}
  former:
    disabled: true
    keys:
      - {{sha256: "{HASHES["former"]}"}}
"""


def bearer(who):
    return {"authorization": f"Bearer {KEYS[who]}"}
