"""A real cluster: one server and several clients, with ACLs and TLS, in a network of their own."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

from nomad_gpu import executables
from nomad_gpu.errors import Error
from nomad_gpu.sim.agent import Agent
from nomad_gpu.sim.sandbox import Sandbox
from tests.support.prerequisites import need
from tests.support.processes import cli


class Member(Agent):
    def __init__(self, cluster, folder, sandbox, role, changes):
        super().__init__(cluster.nomad, folder, sandbox, dev=False)
        self.cluster, self.role, keys = cluster, role, cluster.keys
        self.address = self.address.replace("http", "https")
        base = json.loads((file := self.config_dir / "00-base.json").read_text())
        self.rpc = f"127.0.0.1:{base['ports']['rpc']}"
        base["client" if role == "server" else "server"] = {"enabled": False}
        base[role] |= changes
        base["tls"] = dict.fromkeys(
            ("http", "rpc", "verify_server_hostname", "verify_https_client"), True
        )
        base["tls"] |= {
            "ca_file": f"{keys}/nomad-agent-ca.pem",
            "cert_file": f"{keys}/global-{role}-nomad.pem",
            "key_file": f"{keys}/global-{role}-nomad-key.pem",
        }
        file.write_text(json.dumps(base | {"acl": {"enabled": True}, "name": folder.name}))

    def api(self, path, method="GET", body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"X-Nomad-Token": self.cluster.token}
        request = urllib.request.Request(f"{self.address}/v1/{path}", data, headers, method=method)
        try:
            with self.sandbox.run(self.cluster.opener.open, request, timeout=30) as response:
                text = response.read().decode()
                is_json = response.headers["Content-Type"] == "application/json"
        except urllib.error.HTTPError as error:
            raise Error(f"{method} {path}: {error.read()}") from None
        except OSError as error:
            raise Error(str(error)) from None
        return json.loads(text) if is_json else text

    def node(self):
        if self.role == "client":
            return super().node()
        return {"Status": self.api("status/leader") and "ready"}

    def _stop_jobs(self):
        for job in self.api("jobs?namespace=*"):
            self.api(f"job/{job['ID']}?namespace={job['Namespace']}", "DELETE")
        live = "allocations?namespace=*&filter=ClientStatus+matches+%22pending|running%22"
        self.wait_for(lambda: not self.api(live), "tasks to stop")


class Cluster:
    def __init__(self, nomad, keys):
        self.nomad, self.keys, self.token, self.clients = nomad, keys, "", []
        for kind in ("ca create", *(f"cert create -{one}" for one in ("server", "client", "cli"))):
            subprocess.run([nomad, "tls", *kind.split()], cwd=keys, check=True, capture_output=True)
        self.variables = {
            "NOMAD_CACERT": f"{keys}/nomad-agent-ca.pem",
            "NOMAD_CLIENT_CERT": f"{keys}/global-cli-nomad.pem",
            "NOMAD_CLIENT_KEY": f"{keys}/global-cli-nomad-key.pem",
        }
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.variables["NOMAD_CACERT"])
        context.load_cert_chain(*list(self.variables.values())[1:])
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        self.opener = urllib.request.build_opener(*handlers)

    def token_with(self, name, rules):
        self.server.api(f"acl/policy/{name}", "POST", {"Name": name, "Rules": rules})
        return self.server.api("acl/token", "POST", {"Type": "client", "Policies": [name]})[
            "SecretID"
        ]

    def environment(self, token, **changes):
        return self.variables | {"NOMAD_ADDR": self.server.address, "NOMAD_TOKEN": token} | changes

    def run(self, token, *arguments, **changes):
        return cli(*arguments, sandbox=self.server.sandbox, env=self.environment(token, **changes))

    def spawn(self, token, output, *arguments):
        command, env = [executables.find("nomad-gpu"), *arguments], self.environment(token)
        with output.open("w") as file:
            return self.server.sandbox.run(subprocess.Popen, command, stdout=file, env=env)


@pytest.fixture
def new_cluster(cleanup, new_folder, simulate, nomad):
    def start(*settings):
        """With a client of four GPUs for each of these."""
        cluster, shared = Cluster(nomad, new_folder()), cleanup.enter_context(Sandbox(network=True))
        need(shared.private, "root, for a network namespace")
        cluster.server = cleanup.enter_context(Member(cluster, new_folder(), shared, "server", {}))
        cluster.server.start()
        bootstrap = cluster.server.wait_for(
            lambda: cluster.server.api("acl/bootstrap", "POST"), "ACLs"
        )
        cluster.token = bootstrap["SecretID"]
        for number, its in enumerate(settings):
            machine = simulate("nvlink-pairs-4")
            for gpu, uuid in enumerate(machine.uuids):
                machine.set(gpu, uuid=f"GPU-{number}{uuid[5:]}")
            # Made inside the server's, it shares that one's network.
            sandbox = cleanup.enter_context(shared.run(Sandbox, machine))
            joining = {"servers": [cluster.server.rpc]}
            client = cleanup.enter_context(
                Member(cluster, new_folder(), sandbox, "client", joining)
            )
            client.add_plugin(its)
            client.start()
            cluster.clients.append(client)
        for client in cluster.clients:
            client.wait_for(client.device_groups, "GPUs")
        return cluster

    return start
