"""How ranks that another program started find each other: under torchrun, or under SLURM's srun."""

import os
import re
import secrets
import socket
import time
from collections import Counter
from functools import cache
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from feedline.errors import UserError
from feedline.launch.rank import under_srun


@cache
def common_store() -> dist.Store:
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
    """A part of the common store that no earlier attempt, or job of a sweep, has used.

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


def survey_machines(store: dist.Store) -> None:
    """Count this machine's ranks, if srun did not, and see that the others can reach it."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, node = socket.gethostname(), os.environ.get("SLURM_NODEID", "")
    store.set(f"host/{rank}", f"{host} {node}")
    places = Counter(each.decode() for each in store.multi_get([f"host/{r}" for r in range(size)]))
    if under_srun():
        os.environ["LOCAL_WORLD_SIZE"] = str(places[f"{host} {node}"])
    several = len({place.split(" ")[0] for place in places}) > 1
    if several and "GLOO_SOCKET_IFNAME" not in os.environ and resolves_to_loopback(host):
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
