"""The manifests, against a real API server on loopback. No kubelet runs them."""

import json
import socket
import subprocess

import pytest
from harness import SOURCE, TENSORD, eventually, run, running, tool

MANIFESTS = SOURCE / "deploy/kubernetes"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, certify):
    etcd, server, client = (tool(name) for name in ("etcd", "kube-apiserver", "kubectl"))
    folder = tmp_path_factory.mktemp("cluster")
    certificate, key = certify()
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    store_port, peer_port, api_port = (each.getsockname()[1] for each in sockets)
    for each in sockets:
        each.close()
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    etcd_flags = f"""--data-dir={folder}/etcd --initial-cluster=default={peer}
        --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"""
    server_flags = f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={api_port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file={certificate} --tls-private-key-file={key} --token-auth-file={folder}/tokens
        --service-account-key-file={certificate} --service-account-signing-key-file={key}
        --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24
        --disable-admission-plugins=ServiceAccount"""
    command = [
        client,
        f"--server=https://127.0.0.1:{api_port}",
        f"--certificate-authority={certificate}",
        "--token=secret",
        "--warnings-as-errors",
    ]
    env = {"HOME": str(folder)}
    with (
        open(folder / "log", "w") as log,
        running(etcd, *etcd_flags.split(), stderr=log, env=env),
        running(server, *server_flags.split(), stderr=log, env=env) as process,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            return (
                subprocess.run(
                    [*command, "get", "--raw=/readyz"], capture_output=True, env=env
                ).returncode
                == 0
            )

        eventually(is_ready)
        yield lambda *words, **options: run(*command, *words, env=env, **options)


def pod_of(kubectl, namespace, owner):
    template = json.loads(kubectl("-n", namespace, "get", owner, "-o", "json").stdout)["spec"][
        "template"
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "probe"},
        "spec": template["spec"],
    }


def admit(kubectl, namespace, pod, status=0):
    return kubectl(
        "-n",
        namespace,
        "create",
        "--dry-run=server",
        "-f",
        "-",
        input=json.dumps(pod),
        status=status,
    )


def test_the_manifests_apply_and_their_pods_are_admitted(kubectl):
    for variant in ("daemonset", "workload", "sidecar"):
        kubectl("apply", "--validate=strict", "-k", MANIFESTS / variant)
    daemon = pod_of(kubectl, "tensord", "daemonset/tensord")
    worker = pod_of(kubectl, "tensord", "deployment/counter")
    sidecar = pod_of(kubectl, "tensord-sidecar", "deployment/counter")
    for namespace, pod in [("tensord", daemon), ("tensord", worker), ("tensord-sidecar", sidecar)]:
        admit(kubectl, namespace, pod)
    assert "hostPath" in admit(kubectl, "tensord-sidecar", worker, status=1).stderr

    volumes = {volume["name"]: volume for volume in daemon["spec"]["volumes"]}
    assert volumes["socket"]["hostPath"]["path"] == worker["spec"]["volumes"][0]["hostPath"]["path"]
    config = json.loads(
        kubectl(
            "-n",
            "tensord",
            "get",
            "configmap",
            volumes["config"]["configMap"]["name"],
            "-o",
            "json",
        ).stdout
    )
    run(
        TENSORD,
        "--check",
        "--config",
        "/dev/stdin",
        input=config["data"]["tensord.toml"].replace('"tensord"', "0"),
    )
