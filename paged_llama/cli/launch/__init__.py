"""Running one command in several processes, for tensor parallelism (extras/parallel.py).

Each process is a *worker*, numbered by its *rank*. Worker 0 is the *leader*, and the others are
its *followers*.

    place.py      which worker this process is, and which device it uses
    group.py      connecting the workers with torch.distributed, and sending data between them
    followers.py  starting the followers, unless torchrun has started every worker
    watchdog.py   unblocking the leader when a follower freezes or dies
"""

from paged_llama.cli.launch.followers import started_followers
from paged_llama.cli.launch.group import all_reduce, broadcast, connected, gather
from paged_llama.cli.launch.place import Place, leader_place, room_for_nccl, torchrun_place

__all__ = [
    "Place",
    "all_reduce",
    "broadcast",
    "connected",
    "gather",
    "leader_place",
    "room_for_nccl",
    "started_followers",
    "torchrun_place",
]
