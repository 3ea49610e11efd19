"""Several hosts on one machine, for the benchmarks and the tests. It needs Linux, root and `ip`.

Each host is a network namespace with a TUN device. A process carries their packets, after a delay,
and can drop those of one host without telling either end. Nothing outlives the `with` block.
"""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
DEVICE, MTU = "wan", 9000
CLONE_NEWNET, TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x4000_0000, 0x4004_54CA, 0x1, 0x1000


class Host:
    """Its thread lives in the namespace, and so do the sockets and processes that it makes."""

    def __init__(self, number: int) -> None:
        self.number, self.ip, self._thread = number, f"10.77.0.{number + 1}", ThreadPoolExecutor(1)
        self._processes: list[subprocess.Popen[str]] = []
        self.device = self.call(self._set_up)

    def _set_up(self) -> int:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", DEVICE.encode(), IFF_TUN | IFF_NO_PI))
        commands = f"""link set lo up
            link set {DEVICE} up mtu {MTU} txqueuelen 10000
            address add {self.ip}/24 dev {DEVICE}"""
        subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
        return device

    def call(self, work: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        return self._thread.submit(work, *arguments, **named).result()

    def start(self, *command: object, **options: Any) -> "subprocess.Popen[str]":
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        words = list(map(str, command))
        self._processes.append(self.call(lambda: subprocess.Popen(words, **pipes, **options)))
        return self._processes[-1]

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        """Closes the pipes of its processes, which have been killed, and waits for them."""
        for process in self._processes:
            with process:
                process.wait()
        os.close(self.device)
        self._thread.shutdown()


class Network:
    """`hosts` that are `round_trip` seconds apart."""

    def __init__(self, hosts: int, round_trip: float = 0.0) -> None:
        self.hosts = [Host(number) for number in range(hosts)]
        devices = [host.device for host in self.hosts]
        command = [sys.executable, __file__, str(round_trip / 2), *map(str, devices)]
        self._relay = subprocess.Popen(command, 0, stdin=subprocess.PIPE, pass_fds=devices)

    def toggle(self, host: Host) -> None:
        """Cuts `host` off, or joins it again."""
        assert self._relay.stdin is not None
        self._relay.stdin.write(bytes([host.number]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # All at once, so that none lives to report the death of another.
        for host in self.hosts:
            host.kill()
        for host in self.hosts:
            host.close()
        self._relay.communicate()


def relay(delay: float, devices: list[int]) -> None:
    """Each byte of its input toggles a host. It ends with the input."""
    travelling: deque[tuple[float, int, bytes]] = deque()
    cut: set[int] = set()
    by_address = dict(enumerate(devices, 1))
    while True:
        wait = max(travelling[0][0] - time.monotonic(), 0) if travelling else None
        for ready in select.select([0, *devices], [], [], wait)[0]:
            if not (packet := os.read(ready, MTU)):
                return
            if ready == 0:
                for host in packet:
                    cut ^= {devices[host]}
                continue
            # The last byte of an IPv4 packet's destination is its host's number, plus 1.
            to = by_address.get(packet[19]) if packet[0] >> 4 == 4 else None
            if to is not None and cut.isdisjoint([ready, to]):
                travelling.append((time.monotonic() + delay, to, packet))
        while travelling and travelling[0][0] <= time.monotonic():
            os.write(*travelling.popleft()[1:])


if __name__ == "__main__":
    relay(float(sys.argv[1]), list(map(int, sys.argv[2:])))
