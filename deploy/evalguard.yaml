# The chart with its default values. `cargo xtask manifest` writes this file.
apiVersion: v1
kind: Namespace
metadata:
  name: evalguard
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
# Source: evalguard/templates/admission.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: evalguard
      app.kubernetes.io/component: admission
---
# Source: evalguard/templates/admission.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
---
# Source: evalguard/templates/agent.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: evalguard
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
---
# Source: evalguard/templates/admission.yaml
# The webhook's certificate and key. The first replica to start makes them.
apiVersion: v1
kind: Secret
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
---
# Source: evalguard/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: evalguard-config
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
data:
  agent.toml: |
    version = 1
    policy_dir = "/etc/evalguard/policies"
    [kubernetes]
    namespaces = ["evals"]
    host_paths = []
    kubelet_dir = "/var/lib/kubelet"
    nri_socket = "/run/nri/nri.sock"
---
# Source: evalguard/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: evalguard-policies
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
data:
  offline.toml: |
    version = 1
---
# Source: evalguard/templates/admission.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evalguard-admission
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [evalguard-admission]
    verbs: [get, update]
---
# Source: evalguard/templates/agent.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evalguard
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Source: evalguard/templates/admission.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evalguard-admission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: evalguard-admission}
subjects:
  - {kind: ServiceAccount, name: evalguard-admission, namespace: "evalguard"}
---
# Source: evalguard/templates/agent.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evalguard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: evalguard}
subjects:
  - {kind: ServiceAccount, name: evalguard, namespace: "evalguard"}
---
# Source: evalguard/templates/admission.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [evalguard-admission], verbs: [get, update]}
---
# Source: evalguard/templates/admission.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: evalguard-admission}
subjects:
  - {kind: ServiceAccount, name: evalguard-admission, namespace: "evalguard"}
---
# Source: evalguard/templates/admission.yaml
apiVersion: v1
kind: Service
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
spec:
  selector:
    app.kubernetes.io/name: evalguard
    app.kubernetes.io/component: admission
  ports:
    - {name: https, port: 443, targetPort: https}
---
# Source: evalguard/templates/metrics.yaml
apiVersion: v1
kind: Service
metadata:
  name: evalguard-metrics
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
    app.kubernetes.io/component: agent
spec:
  clusterIP: None
  # An agent that is not ready is the one to hear about.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: evalguard
    app.kubernetes.io/component: agent
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
# Source: evalguard/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: evalguard
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: evalguard
      app.kubernetes.io/component: agent
  updateStrategy:
    # A node has one agent at a time. Between two, the kernel keeps its pods restricted.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: evalguard
        app.kubernetes.io/component: agent
      annotations:
        evalguard.config: fbcbdadff2ab2f98f23a81eb832b1ef405f09e0bf804b5a862c104233c18d8a9
    spec:
      serviceAccountName: evalguard
      # It must know the node's addresses and processes, and asks the cluster's DNS for its pods.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity: {}
      tolerations: [{"operator":"Exists"}]
      imagePullSecrets: []
      containers:
        - name: agent
          image: "localhost/evalguard:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [evalguard, agent, --config=/etc/evalguard/config/agent.toml, "--metrics=0.0.0.0:9464"]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5}
          ports:
            - {name: metrics, containerPort: 9464}
          env:
            - {name: EVALGUARD_STATE_DIR, value: "/var/lib/evalguard"}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"100m","memory":"256Mi"}}
          # Only a privileged container shares the node's cgroup namespace.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/evalguard/config, readOnly: true}
            - {name: policies, mountPath: /etc/evalguard/policies, readOnly: true}
            # These have the same paths as on the node, because the runtime is told some of them.
            - {name: state, mountPath: "/var/lib/evalguard"}
            - {name: seccomp, mountPath: "/var/lib/kubelet/seccomp/evalguard"}
            - {name: nri, mountPath: "/run/nri"}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            - {name: bpf, mountPath: /sys/fs/bpf}
      volumes:
        - {name: config, configMap: {name: evalguard-config}}
        - {name: policies, configMap: {name: "evalguard-policies"}}
        - {name: state, hostPath: {path: "/var/lib/evalguard", type: DirectoryOrCreate}}
        - {name: seccomp, hostPath: {path: "/var/lib/kubelet/seccomp/evalguard", type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: "/run/nri", type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
---
# Source: evalguard/templates/admission.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: evalguard-admission
  namespace: evalguard
  labels:
    app.kubernetes.io/name: evalguard
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: evalguard
      app.kubernetes.io/component: admission
  template:
    metadata:
      labels:
        app.kubernetes.io/name: evalguard
        app.kubernetes.io/component: admission
      annotations:
        evalguard.config: "fbcbdadff2ab2f98f23a81eb832b1ef405f09e0bf804b5a862c104233c18d8a9"
    spec:
      serviceAccountName: evalguard-admission
      hostNetwork: false
      priorityClassName: ""
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: []
      imagePullSecrets: []
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: evalguard
              app.kubernetes.io/component: admission
      containers:
        - name: admission
          image: "localhost/evalguard:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - evalguard
            - kubernetes
            - admit
            - --config=/etc/evalguard/config/agent.toml
            - --name=evalguard-admission
            - "--listen=0.0.0.0:9465"
          ports:
            - {name: https, containerPort: 9465}
          startupProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 120}
          readinessProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 10, timeoutSeconds: 5}
          # It answers until the API server has stopped asking it.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/evalguard/config, readOnly: true}
            - {name: policies, mountPath: /etc/evalguard/policies, readOnly: true}
      volumes:
        - {name: config, configMap: {name: evalguard-config}}
        - {name: policies, configMap: {name: "evalguard-policies"}}
---
# Source: evalguard/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: evalguard-admission
webhooks:
  - name: labelled.mutate.evalguard.internal
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      # The webhook adds its own caBundle.
      service: {name: evalguard-admission, namespace: "evalguard", path: /mutate}
    objectSelector:
      matchExpressions: [{key: evalguard.policy, operator: Exists}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    # Again after another webhook has added a container.
    reinvocationPolicy: IfNeeded
---
# Source: evalguard/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: evalguard-admission
webhooks:
  - name: labelled.validate.evalguard.internal
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      # The webhook adds its own caBundle.
      service: {name: evalguard-admission, namespace: "evalguard", path: /validate}
    objectSelector:
      matchExpressions: [{key: evalguard.policy, operator: Exists}]
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
    # Status, finalizers and deletion go on while the webhook is down.
    matchConditions:
      - name: changes-what-evalguard-reads
        expression: >-
          oldObject == null
          || object.spec.?ephemeralContainers != oldObject.spec.?ephemeralContainers
          || object.metadata.?labels != oldObject.metadata.?labels
          || object.metadata.?annotations[?'evalguard.admitted'] != oldObject.metadata.?annotations[?'evalguard.admitted']
