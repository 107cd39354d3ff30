"""How ranks find each other under torchrun or SLURM's srun, and learn what they share."""

import json
import os
import re
import secrets
import socket
import time
from collections import Counter
from functools import cache
from ipaddress import ip_address
from typing import NamedTuple

import psutil
import torch.distributed as dist

from feedline import machine, world
from feedline.distributed import devices
from feedline.errors import UserError

SPECIAL_STEPS = 0xFFFF_FFF0  # SLURM gives these numbers to a batch script and to salloc's shell


class Resources(NamedTuple):
    """What a rank tells the others about itself."""

    host: str
    node: str  # the launcher's number for it, since containers may all have one name
    cores: list[int]
    gpus: list[str]


def under_srun() -> bool:
    """Return whether this process is one of several tasks that srun started."""
    env = os.environ
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    ordinary = step.isdigit() and int(step) < SPECIAL_STEPS and "SLURM_PTY_PORT" not in env
    return ordinary and tasks > 1 and not dist.is_torchelastic_launched()


def is_launched() -> bool:
    """Return whether torchrun or srun started this process as a rank."""
    return dist.is_torchelastic_launched() or under_srun()


@cache
def common_store() -> dist.Store:
    """Connect to the key-value store that the launcher's variables name."""
    if under_srun():  # give it the variables that torchrun would
        env = os.environ
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # node[07-09],other
        step = int(env.get("SLURM_STEP_ID") or env["SLURM_STEPID"])
        env.setdefault("MASTER_ADDR", first)
        env.setdefault("MASTER_PORT", str(20000 + (31 * int(env["SLURM_JOB_ID"]) + step) % 10000))
        env["RANK"], env["LOCAL_RANK"] = env["SLURM_PROCID"], env["SLURM_LOCALID"]
        env["WORLD_SIZE"] = env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]
    return next(dist.rendezvous("env://"))[0]


def meet() -> dist.Store:
    """Return a part of the common store that no earlier attempt, or job of a sweep, has used.

    After a restart, the store still holds the addresses of the ranks that died. torchrun's agents
    may disagree on the number of restarts, so rank 0 draws a name, and tells it to each rank.
    """
    store, mine = common_store(), secrets.token_hex(8)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store.set(f"hello/{rank}", mine)
    missing = set(range(size)) if rank == 0 else set()
    while missing := {other for other in missing if not store.check([f"{mine}/here/{other}"])}:
        for other in missing:  # a stale greeting gets an answer too, which no one reads
            store.set(f"answer/{store.get(f'hello/{other}').decode()}", mine)
        store.set(f"{mine}/here/0", "")
        time.sleep(0.05)
    fresh = dist.PrefixStore(store.get(f"answer/{mine}").decode(), store)
    fresh.set(f"here/{rank}", "")
    return fresh


def survey_machines(store: dist.Store, gpu_count: int = 0) -> int:
    """Share out the machine's cores and GPUs. Returns how many ranks see the same GPUs as this."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    node = f"{os.environ.get('SLURM_NODEID')} {os.environ.get('GROUP_RANK')}"
    cores = sorted(machine.allowed_cores())
    mine = Resources(socket.gethostname(), node, cores, devices.identities(gpu_count))
    store.set(f"resources/{rank}", json.dumps(mine))
    replies = store.multi_get([f"resources/{other}" for other in range(size)])
    everyone = [Resources(*json.loads(reply)) for reply in replies]
    if any(each.host != mine.host for each in everyone):
        check_reachable(mine.host)

    local = [r for r, each in enumerate(everyone) if (each.host, each.node) == (mine.host, node)]
    world.Peers.on_machine = local
    # A scheduler may already have bound each rank to cores of its own, and to a GPU of its own.
    users = Counter(core for each in everyone if each.host == mine.host for core in each.cores)
    machine.Sharing.cores = round(sum(1 / users[core] for core in cores), 6)
    rivals = [other for other, each in enumerate(everyone) if each.gpus == mine.gpus]
    if gpu_count:
        machine.Sharing.gpu = rivals.index(rank) % gpu_count
        machine.Sharing.ranks_on_gpu = len(rivals[machine.Sharing.gpu :: gpu_count])
    return len(rivals)


def check_reachable(host: str) -> None:
    """Refuse a host name at which other machines could not reach this one."""
    if "GLOO_SOCKET_IFNAME" not in os.environ and resolves_to_loopback(host):
        raise UserError(
            f"The name {host} resolves to a loopback address, at which the other machines cannot "
            "reach it. Set GLOO_SOCKET_IFNAME to the interface that leads to them, one of: "
            f"{', '.join(psutil.net_if_addrs())}."
        )


def resolves_to_loopback(host: str) -> bool:
    try:
        return ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except OSError:  # gloo then falls back to loopback too
        return True
