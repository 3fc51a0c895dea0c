"""Where the storm's nodes live: on loopback, or each in a network namespace of its own.

    node 0 --10.1.0.x-- [bridge "link"] --10.1.0.x-- node 1
    node 0 --10.2.0.x-- [bridge "servers"] --10.2.0.x-- node 1      the sources and the store are at 10.2.0.254

Both bridges are in a namespace that the storm makes for itself, so the machine's own network is never touched.
"""

import os
import subprocess
import sys

_IS_INSIDE = "WDSPREP_STORM_IS_IN_ITS_NAMESPACE"


def enter_own_namespace() -> None:
    """Starts this program again in a new network namespace, unless it is in one by now."""
    if _IS_INSIDE not in os.environ:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvpe("unshare", ["unshare", "--net", *as_root, *sys.orig_argv], os.environ | {_IS_INSIDE: "1"})


def _ip(command: str, prefix: list[str] | None = None) -> None:
    subprocess.run([*(prefix or []), "ip", *command.split()], check=True)


class Loopback:
    nodes, servers = 1, "127.0.0.1"

    def address(self, node: int) -> str:
        return "127.0.0.1"

    def prefix(self, node: int) -> list[str]:
        """What to put before a command to run it on that node."""
        return []

    def set_link(self, is_up: bool) -> None:
        raise NotImplementedError("a single node has no link")

    def close(self) -> None:
        pass


class Namespaces(Loopback):
    nodes, servers = 2, "10.2.0.254"

    def __init__(self) -> None:
        if _IS_INSIDE not in os.environ:
            raise RuntimeError("call enter_own_namespace first")
        # Each of these holds a namespace until its input ends, which it does when this process ends.
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holders = [subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
        _ip("link set lo up")
        for bridge in ("link", "servers"):
            _ip(f"link add name {bridge} up type bridge")
        _ip(f"address add {self.servers}/24 dev servers")
        for node, process in enumerate(self._holders):
            assert process.stdout and process.stdout.readline(), "unshare has failed"
            _ip("link set lo up", self.prefix(node))
            for subnet, bridge in enumerate(("link", "servers"), 1):
                _ip(f"link add name {bridge}{node} type veth peer name eth{subnet} netns {process.pid}")
                _ip(f"link set dev {bridge}{node} master {bridge} up")
                _ip(f"address add 10.{subnet}.0.{node + 1}/24 dev eth{subnet}", self.prefix(node))
                _ip(f"link set dev eth{subnet} up", self.prefix(node))

    def address(self, node: int) -> str:
        return f"10.1.0.{node + 1}"

    def prefix(self, node: int) -> list[str]:
        return ["nsenter", f"--target={self._holders[node].pid}", "--net"]

    def set_link(self, is_up: bool) -> None:
        """A bridge that is down drops packets in silence, as a cut cable between two switches does."""
        _ip(f"link set dev link {'up' if is_up else 'down'}")

    def close(self) -> None:
        for process in self._holders:
            process.communicate()
