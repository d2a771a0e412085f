"""containerd, the kubelet and kube-proxy, in one box for each node."""

import json
from pathlib import Path

from e2e.cluster import tools
from e2e.cluster.base import Cluster
from e2e.cluster.box import Box
from e2e.cluster.commands import run, wait_for
from e2e.cluster.control_plane import ADDRESS, BRIDGE
from e2e.cluster.images import MOUNTED_PACKAGES, PACKAGES, PAUSE

# The kubelet writes these unless they already read so. It is shown copies, not the machine's.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
restrict_oom_score_adj = true  # lowering a score takes CAP_SYS_RESOURCE, which root may lack
cni.bin_dir = "{plugins}"
cni.conf_dir = "{networks}"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.base_runtime_spec = "{spec}"
"""


def _connect(hub: Box, box: Box, number: int) -> None:
    address = f"10.200.0.1{number}"
    # A fixed hardware address, so that the neighbours' tables still hold after a reboot.
    peer = ["peer", "eth0", "address", f"02:00:00:00:00:1{number}", "netns", box.pid]
    # From outside the hub's process namespace, in which the node's pid means nothing.
    run(
        *hub.network(), "ip", "link", "add", box.name, "master", BRIDGE, "up", "type", "veth", *peer
    )
    hub.run("ip", "route", "replace", f"10.244.{number}.0/24", "via", address)
    box.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
    box.run("ip", "link", "set", "eth0", "up")
    box.run("ip", "route", "add", "default", "via", ADDRESS)  # and no further: the hub has none
    box.cover("/etc/resolv.conf", f"nameserver {ADDRESS}\n")


def _base_spec(box: Box) -> str:
    """What every container starts from: containerd's default, and this environment's packages."""
    spec = json.loads(box.run("ctr", "oci", "spec"))
    del spec["process"]["rlimits"]  # Kubernetes' containers inherit the runtime's.
    mount = {"type": "bind", "source": PACKAGES, "destination": MOUNTED_PACKAGES}
    spec["mounts"].append(mount | {"options": ["rbind", "ro"]})
    return json.dumps(spec)


def _start_containerd(box: Box, number: int) -> None:
    addresses = {"type": "host-local", "subnet": f"10.244.{number}.0/24", "dataDir": "/run/ipam"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    networks = box.write("cni/pods.conflist", json.dumps(network)).parent
    plugins, spec = tools.SERVERS / "lib/cni", box.write("container.json", _base_spec(box))
    settings = _CONTAINERD.format(pause=PAUSE, plugins=plugins, networks=networks, spec=spec)
    box.spawn("containerd", "--config", box.write("containerd.toml", settings))
    wait_for("containerd", lambda: box.run("ctr", "version"))


def load_image(box: Box, archive: Path) -> None:
    box.run("ctr", "--namespace=k8s.io", "images", "import", archive)


def start_node(cluster: Cluster, hub: Box, box: Box, number: int, images: list[Path]) -> None:
    box.start()
    _connect(hub, box, number)
    for name, value in _KERNEL_SETTINGS.items():
        box.cover(f"/proc/sys/{name}", f"{value}\n")
    _start_containerd(box, number)
    for archive in images:
        load_image(box, archive)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{cluster.state}/ca.crt"}},
        "cgroupDriver": "cgroupfs",
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,  # there is nowhere to pull an image from again
        "nodeLeaseDurationSeconds": 20,
        "oomScoreAdj": 0,
        "volumePluginDir": "/var/lib/flex",
    }
    if number == 2:  # Here a container that keeps crashing is restarted with next to no backoff.
        kubelet["featureGates"] = {"KubeletCrashLoopBackOffMax": True}
        kubelet["crashLoopBackOff"] = {"maxContainerRestartPeriod": "1s"}
    credentials = f"--kubeconfig={cluster.kubeconfig}"
    settings = box.write("kubelet.json", json.dumps(kubelet))
    box.spawn("kubelet", credentials, f"--config={settings}", f"--node-ip=10.200.0.1{number}")
    box.spawn(
        "kube-proxy",
        credentials,
        "--proxy-mode=nftables",
        "--cluster-cidr=10.244.0.0/16",
        "--oom-score-adj=0",
        # Zero leaves the machine's connection tracking as it is.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    )
