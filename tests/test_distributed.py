import re
import socket

from .processes import PROJECT, finish, start


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return finish(
        start("-m", "torch.distributed.run", *options, *arguments, GLOO_SOCKET_IFNAME="lo")
    )


def test_ddp_fsdp2_and_dtensor_match_a_single_process():
    assert torchrun("-m", "tests.ranks").count("rank checked") == 2


def test_the_training_example_under_torchrun():
    losses = [
        float(loss) for loss in re.findall(r"loss (\S+)", torchrun(PROJECT / "examples/train.py"))
    ]
    assert losses[-1] < losses[0] / 20
