image:
  repository: localhost/evalguard
  tag: ""                 # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []         # such as [{name: registry-login}]

# Eval namespaces: where a pod may choose its policy with the label evalguard.policy. A final * is
# any ending. A pod with that label in any other namespace is refused.
namespaces: [evals]

# Pods that are guarded whatever their own label says. The first rule that matches wins, and its
# namespace is an eval namespace.
rules: []
# - namespace: evals
#   labels: {app: sandbox}    # optional: without it, every pod of the namespace
#   policy: offline

# Policies by name. They reload live, in running pods too.
policies:
  offline: |
    version = 1
# Or the name of a ConfigMap of your own, with a key NAME.toml for each.
policiesConfigMap: ""

# Directories of the node that a guarded pod may mount as a hostPath, such as a data set's.
hostPaths: []

# Names of Secrets in the release's namespace. Only the agent mounts them.
secrets:
  credentials: ""         # each key becomes /etc/evalguard/credentials/KEY, for `from_file`
  signingKey: ""          # log.key: an Ed25519 private key in PEM. Without it each node makes its own
  shipping: ""            # ship.toml, and the file that it names, in /etc/evalguard/shipping

# A ConfigMap whose ca.crt replaces the image's roots, for verifying upstream servers.
upstreamRoots: ""

node:
  stateDir: /var/lib/evalguard
  kubeletDir: /var/lib/kubelet
  nriSocket: /run/nri/nri.sock

agent:
  nodeSelector: {kubernetes.io/os: linux}
  affinity: {}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  maxUnavailable: 1
  annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    # No CPU limit: a throttled agent slows every request of every job.
    limits: {memory: 2Gi}

admission:
  replicas: 2
  address: 0.0.0.0        # "[::]" in a cluster with no IPv4
  port: 9465
  hostNetwork: false      # true where the API server cannot reach pods' addresses
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  priorityClassName: ""
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

metrics:
  address: 0.0.0.0        # on the node; "[::]" in a cluster with no IPv4
  port: 9464
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false

# true: each agent waits for its last guarded pod to go, and then deletes its node's keys and logs.
uninstall: false
