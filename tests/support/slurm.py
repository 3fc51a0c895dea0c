"""A real Slurm cluster of two nodes on this machine.

It lives in namespaces of its own. Its only network is a loopback device, and all its processes end with it.
Each node claims the 8 GPUs and 96 cores that scripts/encode.sbatch asks for.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import kit
import psutil

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "setpriv", "ip")
ACTIVE = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED"}

HOSTS = """
127.0.0.1 localhost login
127.0.0.8 node08
127.0.0.9 node09
"""

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MailProg=/bin/true
MpiDefault=none
GresTypes=gpu
NodeName=node[08-09] Port=[6818-6819] CPUs=96 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""

BOOT = """
set -e
ip link set lo up
ip address add 127.0.0.8/8 dev lo  # with 127.0.0.1 alone, glibc resolves no name for Slurm
hostname login
mount --bind hosts /etc/hosts
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \
    --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in node08 node09; do
    unshare --uts sh -c "hostname $node && exec slurmd -D" &
done
touch booted
wait
"""


def why_not():
    """Why the cluster cannot run here. Empty if it can."""
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    if missing:
        return f"needs {', '.join(missing)}; on Debian: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"], check=False).returncode:
        return "Slurm's daemons need root, and the right to make namespaces"
    return ""


class Slurm:
    def __init__(self, folder, init):
        self.folder, self._init = folder, init
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        self._environment |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(kit.ROOT),
            "NPROC": "1",  # torch finds none of the GPUs that the nodes claim
        }

    def run(self, *command, status=0, **environment):
        """Runs a command on the login node, and returns what it prints. A `status` of None allows any."""
        done = subprocess.run(
            ["nsenter", f"--target={self._init}", "--net", "--pid", "--mount", "--uts", "--wd", *map(str, command)],
            env=self._environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
            check=False,
        )
        assert status in (None, done.returncode), done.stdout
        return done.stdout.strip()

    def submit(self, *arguments, **environment):
        """Returns the job's number."""
        return self.run("sbatch", "--parsable", *arguments, **environment)

    def states(self, job):
        """By the index of the array's task, which is "N/A" for a plain job."""
        lines = self.run("squeue", "--noheader", "--array", "--states=all", f"--jobs={job}", "--format=%K %T")
        return dict(line.split() for line in lines.splitlines())

    def wait(self, job):
        """Returns the states, once the job has ended."""
        self.wait_until(lambda: ACTIVE.isdisjoint(self.states(job).values()))
        return self.states(job)

    def wait_until(self, condition, job=None):
        """Fails at once if that job ends first."""
        for _ in range(1200):
            if condition():
                return
            assert not job or ACTIVE.intersection(self.states(job).values()), self.log(job)
            time.sleep(0.5)
        raise AssertionError(self.run("squeue") + (self.folder / "daemons.log").read_text()[-3000:])

    def log(self, job):
        """What the job has printed, or all tasks of an array."""
        paths = [*self.folder.glob(f"slurm-{job}.out"), *self.folder.glob(f"slurm-{job}_*.out")]
        return "".join(path.read_text() for path in paths)

    def wdsprep_processes(self):
        found = []
        for process in psutil.Process(self._init).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "wdsprep.encode" in process.cmdline():
                    found.append(process)
        return found


def _configure(folder):
    kit.write(folder / "hosts", HOSTS)
    kit.write(folder / "slurm.conf", CONFIGURATION.format(folder=folder))
    kit.write(folder / "gres.conf", f"Name=gpu File={folder}/gpu[0-7]\n")
    kit.write(folder / "munge.key", os.urandom(128)).chmod(0o600)
    for number in range(8):
        (folder / f"gpu{number}").symlink_to("/dev/null")


@contextlib.contextmanager
def cluster(folder):
    _configure(folder)
    namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    with open(folder / "daemons.log", "w") as log:
        unshare = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "bash", "-c", BOOT],
            cwd=folder,
            env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")},
            stdout=log,
            stderr=log,
        )
    try:
        kit.wait_for(lambda: (folder / "booted").exists() or unshare.poll() is not None)
        assert unshare.poll() is None, (folder / "daemons.log").read_text()
        slurm = Slurm(folder, psutil.Process(unshare.pid).children()[0].pid)
        slurm.wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%D %T", status=None) == "2 idle")
        yield slurm
    finally:
        unshare.kill()
        unshare.wait()
