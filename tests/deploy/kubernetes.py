"""A real API server on loopback, with no kubelet and no controllers."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.deploy.files import program
from tests.deploy.fleet import poll
from tests.support.ports import reserved_ports


class Cluster:
    def __init__(self, kubeconfig):
        self._flag = f"--kubeconfig={kubeconfig}"
        self._home = {"HOME": str(kubeconfig.parent)}

    def attempt(self, name, *arguments, **options):
        command = [program(name), self._flag, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=self._home, **options)

    def run(self, name, *arguments, **options):
        done = self.attempt(name, *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, name):
        return json.loads(self.run("kubectl", "get", name, "--output=json"))

    def define(self, kind):
        """The Prometheus Operator is not installed, so its kinds take any `spec`."""
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        definition = head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.run("kubectl", "apply", "--filename=-", input=json.dumps(definition))
        poll(lambda: self.attempt("kubectl", "get", plural).returncode == 0)


@contextmanager
def api_server(folder):
    token, key = secrets.token_hex(), folder / "key.pem"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    with reserved_ports(3) as port, ExitStack() as stack:
        clients, peers = (f"http://127.0.0.1:{port + offset}" for offset in (1, 2))
        etcd = f"""--data-dir=etcd --unsafe-no-fsync --listen-peer-urls={peers}
            --listen-client-urls={clients} --advertise-client-urls={clients}"""
        api = f"""--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs
            --token-auth-file=tokens --service-cluster-ip-range=10.96.0.0/16
            --service-account-issuer=test --service-account-key-file={key}
            --service-account-signing-key-file={key}
            --permit-port-sharing --permit-address-sharing"""
        log = stack.enter_context((folder / "log").open("w"))
        for name, flags in [("etcd", etcd), ("kube-apiserver", api)]:
            process = subprocess.Popen([program(name), *flags.split()], cwd=folder, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
        server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        cluster = Cluster(folder / "config")

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()[-2000:]
            return cluster.attempt("kubectl", "get", "namespace/default").returncode == 0

        poll(is_ready)
        yield cluster
