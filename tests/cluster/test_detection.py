import ctypes
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel import ConfigurationError, Layout
from accel.cluster import rendezvous
from accel.cluster.allocation import detect_allocation, expand_hosts, expand_task_counts, gpus_by_host
from accel.cluster.layout import detect_layout
from tests.support import DEVICE, assert_as_one_process, environment, write_config

BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "node[01-03]",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
SRUN = BATCH | {
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "node[02-03]",
    "SLURM_STEP_TASKS_PER_NODE": "3,1",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
}
OPENMPI = {
    f"OMPI_COMM_WORLD_{key}": value
    for key, value in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
HYDRA = {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2", "MASTER_ADDR": "first"}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "2", "PALS_APID": "4f2c"}
TORCHRUN = {
    "RANK": "0",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "1",
}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, None),
        (BATCH, None),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, None),  # salloc's interactive step
        (SRUN, ("srun", 3, 4, 0, 1, "node02")),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "4"}, ("srun", 3, 4, 0, 1, "node02")),
        (SRUN | OPENMPI, ("openmpi", 1, 2, 1, 2, "127.0.0.1")),
        (SRUN | HYDRA, ("mpich", 2, 4, 0, 2, "first")),
        (SRUN | PALS, ("srun", 3, 4, 0, 1, "node02")),  # Slurm's plugin for Cray's MPI
        (PALS | {"PMI_RANK": "5", "PMI_SIZE": "6", "MASTER_ADDR": "first"}, ("pals", 5, 6, 1, 2, "first")),
        (SRUN | OPENMPI | TORCHRUN, ("torchrun", 0, 8, 0, 4, "first")),
    ],
)
def test_the_innermost_launcher_wins(variables, wanted):
    found = detect_layout(variables)
    assert wanted == (
        found and (found.launcher, found.rank, found.world_size, found.local_rank, found.local_size, found.address)
    )


def pals_file(hosts, nodes_of_ranks):
    """Laid out by ctypes, as a C compiler would lay out version 5 of PALS's structures."""
    size, number = ctypes.c_size_t, ctypes.c_int
    fields = [("version", number), ("total_size", size)]
    for table in ("profile", "command", "rank", "node", "nic"):
        fields += [(f"{table}_size", size), (f"{table}_offset", size), (f"{table}_count", number)]
    header = type("Header", (ctypes.Structure,), {"_fields_": fields})(version=5)
    ranks = b"".join(bytes((number * 3)(0, 0, node)) for node in nodes_of_ranks)
    nodes = b"".join(bytes(number(-1)) + host.ljust(64, b"\0") for host in hosts)
    header.rank_size = 12
    header.rank_offset = ctypes.sizeof(header)
    header.rank_count = len(nodes_of_ranks)
    header.node_size = 68
    header.node_offset = header.rank_offset + len(ranks)
    header.node_count = len(hosts)
    return bytes(header) + ranks + nodes


def test_pals_gives_its_size_and_first_host_in_a_file(tmp_path):
    path = tmp_path / "apinfo"
    variables = PALS | {"PALS_APINFO": str(path)}
    path.write_bytes(pals_file([b"x1", b"x2"], [1, 1, 1, 1, 0, 0]))
    found = detect_layout(variables)
    assert (found.rank, found.world_size, found.address, found.launch_id) == (5, 6, "x2", "4f2c")
    path.write_bytes(path.read_bytes()[:130])
    with pytest.raises(ConfigurationError, match="Export it as PMI_SIZE"):
        detect_layout(variables)


def test_gpus_are_read_from_slurms_details():
    details = """
     Nodes=a[1-2] CPU_IDs=0-7 Mem=64000 GRES=gpu:a100:2(IDX:0,3)
     Nodes=b CPU_IDs=0-7 Mem=64000 GRES=gpu:1g.10gb:2(IDX:0-1),gpu:a100:1(IDX:2),nic:4(IDX:0-3)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
    """
    assert gpus_by_host(details) == {"a1": 2, "a2": 2, "b": 3, "c": 0}


def test_a_rank_of_another_launch_at_the_same_port_is_not_taken():
    store = rendezvous.serve_store("127.0.0.1", None, 10)

    def join(rank, launch):
        place = {"address": "127.0.0.1", "port": store.port, "store_is_served": True}
        rendezvous.meet(Layout(rank=rank, world_size=2, launch_id=launch, **place), timeout=1)

    with ThreadPoolExecutor(2) as threads:
        for attempt in [threads.submit(join, 0, "first"), threads.submit(join, 1, "second")]:
            assert "never came" in str(attempt.exception())


def test_a_broken_environment_is_named():
    for change, message in ({"RANK": "x"}, "RANK is 'x'"), ({"RANK": "8"}, "rank 8 of 8"):
        with pytest.raises(ConfigurationError, match=message):
            detect_layout(TORCHRUN | change)


def test_batch_script_without_srun_uses_its_own_node_and_warns(tmp_path, cli, monkeypatch):
    for name, value in BATCH.items():
        monkeypatch.setenv(name, value)
    status, _, log = cli("train", write_config(tmp_path), "-s", tmp_path / "run")
    assert status == 0 and "allocation has 3 nodes, and this run uses only 1" in log
    assert_as_one_process(tmp_path / "run", world_size=1)


def test_node_lists():
    assert expand_hosts("gpu[08-11,15],login-a[1-2]") == [
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu11",
        "gpu15",
        "login-a1",
        "login-a2",
    ]
    assert expand_task_counts("2(x3),1") == [2, 2, 2, 1]
    for bad in ("a[1", "a[3-1]", "a[x]", "a[0-999999999]", "a[0-9999]b[0-9999]"):
        with pytest.raises(ConfigurationError, match="Can't read"):
            expand_hosts(bad)


RANGES = st.builds(
    lambda low, more, width: f"{low:0{width}}" + f"-{low + more:0{width}}" * bool(more),
    st.integers(0, 110),
    st.integers(0, 4),
    st.integers(1, 4),
)
BRACKETED = st.builds(
    lambda name, ranges: f"{name}[{','.join(ranges)}]",
    st.from_regex(r"[a-z][a-z-]{0,4}", fullmatch=True),
    st.lists(RANGES, min_size=1, max_size=3),
)
ENTRIES = st.from_regex(r"[a-z][a-z0-9]{0,4}", fullmatch=True) | st.lists(BRACKETED, min_size=1, max_size=2).map(
    "".join
)


@pytest.mark.skipif(not shutil.which("scontrol"), reason="needs Slurm's scontrol")
@given(st.lists(ENTRIES, min_size=1, max_size=3).map(",".join))
def test_node_lists_expand_as_scontrol_does(tmp_path_factory, text):
    (config := tmp_path_factory.getbasetemp() / "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    theirs = subprocess.run(
        ["scontrol", "show", "hostnames", text],
        env=environment(SLURM_CONF=str(config)),
        capture_output=True,
        text=True,
        check=True,
    )
    assert expand_hosts(text) == theirs.stdout.split()


def test_pbs_node_file_with_a_line_per_core_gives_one_agent_a_node(tmp_path):
    (tmp_path / "nodes").write_bytes(b"a\r\na\r\na\r\nb\r\nb\r\n\r\n")
    commands = detect_allocation({"PBS_NODEFILE": str(tmp_path / "nodes")}).commands(["agent"])
    assert commands == [["pbsdsh", "-n", "0", "--", "agent", "0"], ["pbsdsh", "-n", "3", "--", "agent", "1"]]


def test_two_jobs_that_want_the_same_port_each_find_their_own_ranks(monkeypatch):
    ports = rendezvous._candidate_ports(Layout(job_id="shared"))
    monkeypatch.setattr(rendezvous, "_candidate_ports", lambda layout: ports)

    def join(job, rank):
        store, _ = rendezvous.meet(Layout(rank=rank, world_size=2, address="127.0.0.1", job_id=job), timeout=30)
        store.set("job", job) if rank == 0 else None
        return store, store.get("job").decode()

    with socket.create_server(("127.0.0.1", ports[0])), ThreadPoolExecutor(4) as threads:
        assert [job for _, job in list(threads.map(join, "abab", [0, 0, 1, 1]))] == list("abab")
        with pytest.raises(ConfigurationError, match=f"Can't listen on port {ports[0]}"):
            rendezvous.serve_store("127.0.0.1", ports[0], 1)


@pytest.mark.slow
def test_mpi4py_is_never_imported_outside_mpi(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise SystemExit('mpi4py was imported')")
    code = (
        f"import accel, accel_mpi, tests.support; print(accel.init_distributed(device='{DEVICE}').launcher); "
        f"accel.train('{write_config(tmp_path, 'mpi')}', 'run')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=100,
        check=True,
    )
    assert done.stdout == "none\n"
    assert_as_one_process(tmp_path / "run")


def test_launch_needs_an_allocation(cli):
    assert "inside a Slurm or PBS allocation" in cli("launch", "--", "doctor")[2] and cli("launch")[0] == 2
    assert accel.Launcher.list_available() == ["torchrun", "openmpi", "mpich", "pals", "srun"]
