"""An emulated machine with a core and 640 MiB on each of two NUMA nodes, and a shell on it."""

import os
import re
import select
import shutil
import subprocess
from pathlib import Path

SHELL = """stty -echo -onlcr
echo "<<0>>"
while read -r line; do
  eval "$line" </dev/null 2>&1
  echo "<<$?>>"
done
"""
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /tmp
ip link set lo up
{SHELL}"""


def install(program, root):
    """Copies a program into /bin, with its libraries."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    for library in re.findall(r"(/\S+) \(0x", listing):
        target = root / library[1:]
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            shutil.copy(library, target)
    shutil.copy(program, root / "bin")


class Machine:
    def __init__(self, root, boot_options):
        """`root` is a folder with a system that runs SHELL on its serial port."""
        disk = Path(f"{root}.img")
        subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext4", "-d", root, disk, "1500M"], check=True)
        options = "-cpu max -smp 2,sockets=2 -m 1280 -nodefaults -display none -serial stdio"
        for node in (0, 1):
            options += f" -object memory-backend-ram,id=ram{node},size=640M"
            options += f" -numa node,nodeid={node},cpus={node},memdev=ram{node}"
        self.process = subprocess.Popen(
            [
                *("qemu-system-x86_64", *options.split(), "-no-reboot"),
                *("-drive", f"file={disk},format=raw,if=none,id=disk"),
                *("-device", "nvme,serial=0,drive=disk"),
                *("-kernel", os.environ["YOKE_GUEST_KERNEL"]),
                *("-append", f"root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 {boot_options}"),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.read_reply()

    def read_reply(self):
        text = b""
        while not (end := re.search(rb"<<(\d+)>>\n", text)):
            assert select.select([self.process.stdout], [], [], 600)[0], text
            more = self.process.stdout.read(65536)
            assert more, text
            text += more
        return int(end[1]), text[: end.start()].decode(errors="replace")

    def run(self, command, status=0):
        self.process.stdin.write(command.encode() + b"\n")
        ended_with, text = self.read_reply()
        assert ended_with == status, text
        return text

    def close(self):
        self.process.kill()
        self.process.communicate()


class Guest(Machine):
    def __init__(self, root, programs):
        """`root` is a folder with the files that the guest is to have, beside BusyBox."""
        for folder in ("bin", "proc", "sys", "dev", "tmp"):
            (root / folder).mkdir()
        for program in [*programs, shutil.which("busybox"), shutil.which("numactl")]:
            install(program, root)
        (root / "init").write_text(INIT)
        (root / "init").chmod(0o755)
        super().__init__(root, "init=/init")
