#!/bin/bash
# kubernetes.sh DRIVER CGROUP DNS CNI-PLUGINS: starts a cluster of one node in a seal.
# The node is 10.77.0.2. Pods are in 10.201.0.0/24, and Services in 10.202.0.0/24.
# A test that fixes a Service's address takes one of the first 16, which Kubernetes hands out last.
set -euo pipefail
driver=$1 cgroup=$2 dns=$3 plugins=$4 node=10.77.0.2 by_systemd=false
[ "$driver" != systemd ] || cgroup=/ by_systemd=true
export GOGC=400

start() { "${@:2}" </dev/null >>"$1.log" 2>&1 & echo $! >"$1.pid"; }
await() {
  until "$@" >await.log 2>&1; do
    [ $SECONDS -lt 300 ] || { echo "waited in vain for: $*"; tail -n 15 ./*.log; exit 1; } >&2
    sleep 0.2
  done
}

# systemd mounts this on a real node.
mountpoint --quiet /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf
echo 1 >/proc/sys/net/ipv4/ip_forward
mkdir -p cni .kube
cat >cni/10-lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "10.201.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab:1"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$plugins"
  conf_dir = "$PWD/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = $by_systemd
# runc under gVisor's name, behind a handler whose own name says nothing.
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.other]
  runtime_type = "io.containerd.runc.v2"
  options.BinaryName = "$PWD/runsc"
[plugins."io.containerd.nri.v1.nri"]
  disable = false
END
ln -s "$(command -v runc)" runsc
start containerd containerd --config containerd.toml
start etcd etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
  --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=lab \
  -keyout ca.key -out ca.crt 2>/dev/null
openssl req -x509 -CA ca.crt -CAkey ca.key -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
  -subj /CN=api -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$node,IP:10.202.0.1" \
  -keyout tls.key -out tls.crt 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
kubeconfig=$PWD/.kube/config
install -m 600 /dev/stdin "$kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: admin, namespace: evals}}]
clusters: [{name: lab, cluster: {server: "https://$node:6443", certificate-authority: $PWD/ca.crt}}]
users: [{name: admin, user: {token: "$token"}}]
END
start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $node \
  --advertise-address $node --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv \
  --authorization-mode RBAC --service-account-key-file tls.crt --service-account-signing-key-file tls.key \
  --service-account-issuer https://$node:6443 --service-cluster-ip-range 10.202.0.0/24 --allow-privileged \
  --kubelet-preferred-address-types InternalIP

await ctr version
for image in job.tar agent.tar; do ctr --namespace k8s.io images import $image >/dev/null; done
await kubectl get --raw /readyz
start controllers kube-controller-manager --kubeconfig "$kubeconfig" --leader-elect=false --secure-port 0 \
  --service-account-private-key-file tls.key --root-ca-file ca.crt --flex-volume-plugin-dir "$PWD/flex"
start scheduler kube-scheduler --kubeconfig "$kubeconfig" --leader-elect=false --secure-port 0
start proxy kube-proxy --kubeconfig "$kubeconfig" --hostname-override lab --proxy-mode iptables \
  --cluster-cidr 10.201.0.0/24 --oom-score-adj 0 --conntrack-max-per-core 0 \
  --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $node
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: $driver
cgroupRoot: $cgroup
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
clusterDomain: cluster.local
clusterDNS: [$dns]
resolvConf: /etc/resolv.conf
volumePluginDir: $PWD/flex
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# The tests wait for these.
syncFrequency: 5s
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
END
start kubelet kubelet --config kubelet.yaml --kubeconfig "$kubeconfig" --node-ip $node --hostname-override lab
await kubectl wait --for=condition=Ready node/lab --timeout=0
await kubectl get serviceaccount default --namespace default
