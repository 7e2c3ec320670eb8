"""Two emulated machines with Soft-RoCE, on a cable that leads only to each other.

Each boots Debian's kernel, sees this machine's programs read-only, and runs one `Inside`.
"""

import os
import shutil
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL = Path(os.environ.get("KVPEER_TEST_KERNEL", ROOT / ".kernel"))
PROVIDERS = Path("/etc/libibverbs.d")
MODULES = [
    *("virtio_pci", "virtio_net", "virtio_console", "9pnet_virtio", "9p"),
    *("crc32_generic", "rdma_rxe", "ib_uverbs", "sch_ingress", "cls_u32", "act_gact"),
]
ANSWER_S = 300

INIT = """#!/busybox sh
/busybox mount -t proc x /proc; /busybox mount -t sysfs x /sys; /busybox mount -t devtmpfs x /dev
{mounts}
for folder in bin sbin lib lib64; do /busybox ln -s usr/$folder /$folder; done
export PATH=/usr/bin:/usr/sbin HOME=/tmp PYTHONPATH={path} UCX_LOG_FILE=stderr
export UCX_RC_TIMEOUT=4s  # So that a writer's retries outlast an emulated fence.
mkdir /dev/shm; mount -t tmpfs x /dev/shm; /busybox hostname $name
ip link set lo up; ip addr add $address/24 dev eth0; ip link set eth0 mtu 4200 up
rdma link add rxe0 type rxe netdev eth0; ulimit -l unlimited
/usr/bin/setpriv --bounding-set -ipc_lock {python} -m tests.rdma.inside /dev/vport*
echo "exit status $?"; /busybox poweroff -f
"""


def obstacle():
    if not all(map(shutil.which, ["qemu-system-x86_64", "busybox", "rdma"])):
        return "qemu-system-x86, busybox-static and iproute2 are needed"
    if not (PROVIDERS / "rxe.driver").exists():
        return "ibverbs-providers is needed"
    return None if list(KERNEL.glob("boot/vmlinuz-*")) else "`make .kernel` unpacks the kernel"


def shared_folders():
    wanted = ["/usr", sys.base_prefix, sys.prefix, ROOT, *python_path()]
    folders = sorted({Path(folder).resolve() for folder in wanted})
    return [folder for folder in folders if not set(folder.parents) & set(folders)]


def python_path():
    return [str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]


def build_image(work):
    root, [modules] = work / "root", (KERNEL / "lib/modules").iterdir()
    for folder in ("proc", "sys", "dev", "tmp", "etc"):
        (root / folder).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root)
    shutil.copy("/etc/ld.so.cache", root / "etc")
    shutil.copytree(PROVIDERS, root / "etc" / PROVIDERS.name)
    if not (modules / "modules.dep").exists():
        subprocess.run(["busybox", "depmod", "-b", KERNEL, modules.name], check=True)
    rows = [row.replace(":", "").split() for row in (modules / "modules.dep").open()]
    needs = {Path(row[0]).stem: row[::-1] for row in rows}
    steps = []
    for path in dict.fromkeys(path for module in MODULES for path in needs.get(module, ())):
        shutil.copy(modules / path, root)
        steps.append(f"/busybox insmod /{Path(path).name}")
    for tag, folder in enumerate(shared_folders()):
        mount = "/busybox mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose"
        steps += [f"/busybox mkdir -p {folder}", f"{mount} share{tag} {folder}"]
    python = Path(sys.prefix).resolve() / "bin/python"
    init = INIT.format(mounts="\n".join(steps), path=":".join(python_path()), python=python)
    (root / "init").write_text(init)
    (root / "init").chmod(0o755)
    subprocess.run("find . | busybox cpio -o -H newc > ../image", shell=True, check=True, cwd=root)
    # A guest cannot keep bytecode, and compiles slowly.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    warm_up = [python, "-c", "import tests.rdma.inside"]
    subprocess.run(warm_up, check=True, cwd=ROOT, env=environment)


class Guest:
    """Has the methods of `Inside`."""

    def __init__(self, work, number):
        self.ip, self.log = f"10.9.0.{number}", work / f"log{number}"
        ours, theirs = socket.socketpair()
        cable = f"local.path=cable{number},remote.path=cable{3 - number}"
        options = [
            *("-accel tcg", "-cpu max", "-m 1536M", "-nodefaults", "-display none", "-no-reboot"),
            f"-serial file:{self.log} -initrd image -kernel {next(KERNEL.glob('boot/vmlinuz-*'))}",
            f"-netdev dgram,id=cable,local.type=unix,remote.type=unix,{cable}",
            f"-device virtio-net-pci,netdev=cable,mac=52:54:00:00:00:0{number},romfile=",
            f"-chardev socket,id=calls,fd={theirs.fileno()}",
            "-device virtio-serial-pci -device virtserialport,chardev=calls",
            *(
                f"-virtfs local,path={folder},mount_tag=share{tag},security_model=none,"
                "readonly=on,multidevs=remap"
                for tag, folder in enumerate(shared_folders())
            ),
        ]
        boot = f"console=ttyS0 quiet panic=-1 mitigations=off name=guest{number} address={self.ip}"
        command = ["qemu-system-x86_64", *" ".join(options).split(), "-append", boot]
        self._process = subprocess.Popen(command, cwd=work, pass_fds=[theirs.fileno()])
        theirs.close()
        self._calls = Connection(ours.detach())

    def __getattr__(self, method):
        def call(*arguments, **options):
            self._calls.send((method, arguments, options))
            return self.answer()

        return call

    def answer(self):
        try:
            assert self._calls.poll(ANSWER_S), self.log.read_text()
            error, value = self._calls.recv()
        except (EOFError, OSError):
            error = "the guest has stopped"
        assert not error, f"{error}\n{self.log.read_text()}"
        return value

    def shut_down(self):
        """Returns its console's text."""
        self._calls.send(None)
        self._process.wait(ANSWER_S)
        return self.log.read_text()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._calls.close()
