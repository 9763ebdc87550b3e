"""Running one command in several processes, which are called workers.

place.py      which worker this process is, and which device it uses
group.py      connecting the workers with torch.distributed, and what they send each other
followers.py  starting the other workers, where torchrun has not
watchdog.py   ending worker 0's wait for one that has frozen or died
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
