"""Which group a process takes itself to be in. Hosts are only named here, and never contacted."""

import inspect
import os
import socket

import jax
import pytest

from onward.cluster import join
from onward.cluster.join import GroupSpec, find_group, own_gpus
from onward.cluster.layout import ProcessLayout
from onward.errors import UsageError
from onward.utils.distributed import describe_lost_peer, is_lost_peer

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[07-08,12],big1",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_PROCID": "5",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
    "JAX_PLATFORMS": "cpu",
}


def test_a_task_of_a_slurm_step_finds_its_group_and_each_start_its_own_port():
    spec = find_group(ProcessLayout(), SLURM)
    assert (spec.coordinator.partition(":")[0], spec.size, spec.index) == ("rack2-gpu07", 7, 5)
    assert (spec.local_index, spec.local_size) == (1, 2)
    assert find_group(ProcessLayout(), SLURM | {"SLURM_PROCID": "0"}).coordinator == spec.coordinator
    assert find_group(ProcessLayout(), SLURM | {"SLURM_RESTART_COUNT": "1"}).coordinator != spec.coordinator
    bound = find_group(ProcessLayout(), SLURM | {"SLURM_GPUS_PER_TASK": "4"})
    assert (bound.local_index, bound.local_size) == (0, 1)


@pytest.mark.parametrize(
    ("layout", "environ"),
    [
        (
            ProcessLayout(),
            {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "JAX_PLATFORMS": "cpu"},
        ),
        (ProcessLayout(), SLURM | {"SLURM_PTY_PORT": "1"}),
        (ProcessLayout(processes=1), SLURM),
        (ProcessLayout(), {"SKYPILOT_NODE_IPS": "first", "JAX_PLATFORMS": "cpu"}),
    ],
)
def test_a_batch_script_a_shell_and_a_single_node_stay_alone(layout, environ):
    assert find_group(layout, environ) is None


@pytest.mark.parametrize(
    ("variables", "is_pod"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_SKIP_MDS_QUERY": "1"}, False),  # Kaggle sets these.
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "first,second", "TPU_SKIP_MDS_QUERY": "1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "first", "MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_a_tpu_with_one_host_waits_for_no_others(variables, is_pod, monkeypatch):
    monkeypatch.setattr(join.glob, "glob", lambda pattern: ["/dev/accel0"])
    monkeypatch.setattr(join.importlib.util, "find_spec", lambda name: name == "libtpu")
    assert find_group(ProcessLayout(), variables) == (GroupSpec() if is_pod else None)


def test_the_text_of_an_nccl_error_is_kept():
    error = RuntimeError("INTERNAL: NCCL operation failed:\n unhandled system error (no socket interface)")
    assert is_lost_peer(error) and "unhandled system error (no socket interface)" in describe_lost_peer(error)


def test_skypilots_nodes_meet_at_the_first_and_a_tpu_is_left_to_jax(monkeypatch):
    nodes = {"SKYPILOT_NODE_IPS": "first\nsecond", "SKYPILOT_NODE_RANK": "1"}
    spec = find_group(ProcessLayout(), nodes | {"JAX_PLATFORMS": "cpu"})
    assert (spec.coordinator.partition(":")[0], spec.size, spec.index) == ("first", 2, 1)
    monkeypatch.setattr(join.glob, "glob", lambda pattern: ["/dev/accel0"])
    monkeypatch.setattr(join.importlib.util, "find_spec", lambda name: name == "libtpu")
    assert find_group(ProcessLayout(), nodes) == GroupSpec()
    assert find_group(ProcessLayout(), {"JAX_PLATFORMS": "cpu"}) is None


@pytest.mark.parametrize(
    ("on_host", "devices", "visible", "own"),
    [
        ((0, 1), None, "0,1,2,3", [0, 1, 2, 3]),
        ((1, 2), None, "4,5,6,7", [2, 3]),
        ((1, 2), 1, "0,1,2,3", [1]),
        ((1, 2), [1, 3], "0,1,2,3", [3]),
        ((1, 2), None, "GPU-a", None),
        ((1, 2), 2, "", None),
    ],
)
def test_processes_on_one_host_divide_its_gpus(on_host, devices, visible, own):
    spec = GroupSpec(local_index=on_host[0], local_size=on_host[1])
    assert own_gpus(spec, ProcessLayout(devices), {"CUDA_VISIBLE_DEVICES": visible}) == own


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices all", "expected a number such as 4, or a list"),
        ("--devices 0", "expected a number such as 4"),
        ("--devices 99999", "over the limit of 1,024"),
        ("--processes 999", "at most 256 processes"),
        ("--coordinator 127.0.0.1:9", "give all of --coordinator"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "expected process 0's HOST:PORT"),
        ("--coordinator 127.0.0.1:9 --processes 2 --process-id 2", "from 0 to 1, but got 2"),
        (
            "--devices 3",
            "data.batch_size: A batch of 8 can't be split evenly across 3 devices. "
            "Use a batch size of 6 or 9.",
        ),
    ],
)
def test_mistakes_in_the_layout_are_explained(flags, message, project, onward_cli):
    assert message in onward_cli("train", project, *flags.split(), code=2).err


@pytest.mark.slow
def test_a_gpus_memory_is_taken_as_needed_up_to_the_cap(project, onward_cli, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    monkeypatch.setattr(
        os,
        "environ",
        {k: v for k, v in os.environ.items() if "XLA_" not in k} | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"},
    )
    assert "2 x cpu" in onward_cli("train", project, "gpu_memory=0.4", "duration=1", "--devices", "2,5").err
    options = generate_pjrt_gpu_plugin_options()
    assert (options["preallocate"], options["memory_fraction"]) == (False, 0.4)


def test_tasks_that_would_each_start_a_group_are_refused():
    with pytest.raises(UsageError, match="has already started 2 tasks"):
        find_group(
            ProcessLayout(processes=2),
            {"SKYPILOT_NODE_IPS": "a b", "SKYPILOT_NODE_RANK": "0", "JAX_PLATFORMS": "cpu"},
        )


def test_a_port_that_is_taken_is_explained(project, onward_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        group = ["--coordinator", f"127.0.0.1:{taken.getsockname()[1]}", "--processes", 2, "--process-id", 0]
        assert "Address already in use" in onward_cli("train", project, *group, code=1).err


def test_jax_still_has_the_private_names_that_keep_a_group_to_loopback():
    global_state, make_cpu_client, make_collectives = join._import_jax_internals()
    assert hasattr(global_state, "client")
    assert next(iter(inspect.signature(make_cpu_client).parameters)) == "collectives"
    assert "hostname" in make_collectives.__doc__  # A compiled function has its signature only there.


@pytest.mark.parametrize(
    "name",
    [
        "jax._src.distributed.global_state",
        "jax._src.xla_bridge.make_cpu_client",
        "jaxlib._jax.make_gloo_tcp_collectives",
    ],
)
def test_without_one_of_them_a_local_group_is_refused_before_it_listens(name, monkeypatch):
    def listen(*arguments, **options):
        pytest.fail("It began to listen.")

    monkeypatch.setattr(socket, "create_server", listen)
    monkeypatch.setattr(jax.distributed, "initialize", listen)
    monkeypatch.delattr(name)
    message = f"loopback interface only.*{name.rpartition('.')[2]}.*Install an older JAX"
    with pytest.raises(UsageError, match=message):
        join.join(GroupSpec("127.0.0.1:9", 2, 0), ProcessLayout(), stall_seconds=60)


def test_the_users_own_lost_connection_is_not_taken_for_a_lost_process():
    assert is_lost_peer(ValueError("UNKNOWN: Gloo all-reduce failed: Connection reset by peer"))
    assert not is_lost_peer(RuntimeError("Connection reset by my label server"))
