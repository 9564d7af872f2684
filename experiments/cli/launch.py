"""Setting up the command line's process: its peers and its GPUs."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax

from ..errors import UserError
from ..training.devices import avoid_waiting_on_a_cache
from .compilation_cache import keep_compiled_programs, let_each_process_compile_alone


def set_up_process(distributed: bool, coordinator: str | None, count: int | None, index: int | None) -> None:
    """A process on its own gets a compilation cache. Among several, only process 0 would have any entries."""
    options: dict[str, Any]
    if (coordinator, count, index) == (None, None, None):
        if not distributed:
            keep_compiled_programs()
            return
        options = {"local_device_ids": local_device_ids(os.environ)}
    else:
        if coordinator is None or count is None or index is None or distributed:
            raise UserError("Give either --distributed, or all of --coordinator, --num-processes and --process-id.")
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise UserError(f"--coordinator is {coordinator}. Give process 0's address as HOST:PORT.")
        if not 0 <= index < count:
            raise UserError(f"--process-id is {index}. It counts from 0, and is below --num-processes.")
        # JAX's defaults would listen on every interface, and might ask a cloud's metadata service.
        options = {"coordinator_bind_address": coordinator, "cluster_detection_method": "deactivate"}
    jax.config.update("jax_enable_preemption_service", False)  # The loop handles SIGTERM itself.
    let_each_process_compile_alone()
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join the other processes: {error}\nCheck --coordinator, --num-processes and --process-id."
        ) from error
    avoid_waiting_on_a_cache()


def local_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """This process's share of the GPUs that it sees: [] for all of them, or None to leave the choice to JAX.

    Under Slurm and Open MPI, JAX takes one GPU for each process, however few processes a host has.
    """
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        rank, processes = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{name}"]) for name in ("RANK", "SIZE"))
    elif "SLURM_LOCALID" in environment:
        rank, processes = int(environment["SLURM_LOCALID"]), _slurm_tasks_here(environment)
    else:
        return None
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else int(environment.get("SLURM_GPUS_ON_NODE", 0))
    on_host = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    if processes == 1 or visible < on_host or 0 < visible < processes:  # The last two: it sees only its own.
        return list(range(visible))
    return list(range(rank * visible // processes, (rank + 1) * visible // processes)) or None


def _slurm_tasks_here(environment: Mapping[str, str]) -> int:
    """From a list such as `2(x3),1`: two tasks on each of three hosts, and one on the fourth."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if counts := [int(tasks) for tasks, hosts in groups for _ in range(int(hosts or 1))]:
        return counts[int(environment.get("SLURM_NODEID", 0))]
    return -(-int(environment.get("SLURM_NTASKS", 1)) // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
