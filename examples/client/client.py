"""Applies a job, starts it and follows its run, through the coordinator's gRPC API."""

import argparse
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc
import yaml

# grpcio-tools generates the modules in memory, from .proto files that it finds on the import path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
api, services = grpc.protos_and_services("rowferry/v1/coordinator.proto")
access = grpc.protos("rowferry/v1/access.proto")

# The coordinator's certificate has this name, whatever its address.
SERVER_NAME = "coordinator.rowferry.internal"
DEADLINE_SECONDS = 30
PROBE_SECONDS = 5
ATTEMPTS = 30
# The receipt of a run on many agents can be larger than gRPC's default of 4 MiB.
LARGEST_MESSAGE = 64 << 20

T = TypeVar("T")


def connect(profile: Path) -> grpc.Channel:
    """A profile may list several coordinators, of which only the leader answers."""
    keys: dict[str, str] = yaml.safe_load(profile.read_text())
    credentials = grpc.ssl_channel_credentials(
        root_certificates=keys["authority"].encode(),
        private_key=keys["key"].encode(),
        certificate_chain=keys["certificate"].encode(),
    )
    options = [
        ("grpc.ssl_target_name_override", SERVER_NAME),
        ("grpc.max_receive_message_length", LARGEST_MESSAGE),
    ]
    *others, last = (address.strip().removeprefix("https://") for address in keys["coordinator"].split(","))
    for address in others:
        channel = grpc.secure_channel(address, credentials, options)
        try:
            stub = services.CoordinatorServiceStub(channel)
            stub.GetCaller(access.GetCallerRequest(), timeout=PROBE_SECONDS)
            return channel
        except grpc.RpcError:
            channel.close()
    return grpc.secure_channel(last, credentials, options)


class Client:
    def __init__(self, channel: grpc.Channel) -> None:
        self.stub = services.CoordinatorServiceStub(channel)

    def apply(self, path: Path) -> str:
        """Gives the job's name. A job that names a script or schema file needs `attachments` too."""
        request = api.ApplyJobRequest(file=api.JobFile(source=path.read_text("utf-8"), file_name=path.name))
        return str(self.stub.ApplyJob(request, timeout=DEADLINE_SECONDS).job)

    def start(self, job: str, key: str) -> str:
        """Gives the id of the job's one run with this key."""
        request = api.StartRunRequest(job=job, idempotency_key=key)
        return str(self.stub.StartRun(request, timeout=DEADLINE_SECONDS).run.run)

    def watch(self, run: str) -> Any:
        """Gives the run's last receipt."""
        shown = None
        for update in self.stub.WatchRun(api.WatchRunRequest(run=run)):
            done = sum(step.state == api.STEP_STATE_SUCCEEDED for step in update.run.steps)
            if done != shown:
                print(f"{done} of {len(update.run.steps)} steps have succeeded", file=sys.stderr)
                shown = done
            if update.run.state != api.RUN_STATE_RUNNING:
                return update.run
        raise ConnectionError("the watch ended before the run did")


def once(profile: Path, call: Callable[[Client], T]) -> T:
    with connect(profile) as channel:
        return call(Client(channel))


def patiently(profile: Path, call: Callable[[Client], T]) -> T:
    """Outlasts a restart or a change of leader. Only for a call that does no harm if it is repeated."""
    for _ in range(ATTEMPTS - 1):
        try:
            return once(profile, call)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            time.sleep(1)
    return once(profile, call)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path, help="the coordinator's admin.yaml")
    parser.add_argument("job", type=Path, help="a job file")
    parser.add_argument("--key", default=str(uuid.uuid4()), help="an idempotency key (default: a new one)")
    arguments = parser.parse_args()
    try:
        job = once(arguments.profile, lambda client: client.apply(arguments.job))
        run = patiently(arguments.profile, lambda client: client.start(job, arguments.key))
        receipt = patiently(arguments.profile, lambda client: client.watch(run))
    except grpc.RpcError as error:
        print(f"error: {error.code().name}: {error.details()}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(run, api.RunState.Name(receipt.state))
    for step in receipt.steps:
        print(f"{step.name} on {step.agent}:", step.error.message or f"rows written: {step.counts.written}")
    return 0 if receipt.state == api.RUN_STATE_SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main())
